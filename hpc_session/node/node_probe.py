"""What `doctor --probe` runs on each node. It writes what it finds to the node's log, and waits to be dialled."""

import os
import socket
import sys
import time

import msgspec

from hpc_session import __version__
from hpc_session.node import host
from hpc_session.node.gpus import open_driver
from hpc_session.protocol import agent_link, messages, probe_link
from hpc_session.transport import addresses
from hpc_session.transport.tunnel.uplink import AWAIT_DIAL, Uplink
from hpc_session.util import commands

_ASK_TORCH = "import torch; print(torch.__version__)"


def main() -> None:
    ticket = msgspec.json.decode(sys.stdin.buffer.read(), type=agent_link.Ticket)
    os.environ.update(ticket.env)
    reachable, tried = addresses.routes(ticket.addresses, ticket.port)
    reply = commands.run([sys.executable, "-P", "-c", _ASK_TORCH], 300, env=os.environ)
    found = probe_link.NodeFindings(
        host=socket.gethostname(),
        alias=host.alias() or "",
        python=messages.printable(f"{sys.version.split()[0]} ({sys.executable})"),
        version=__version__,
        torch="" if reply.code else reply.out.split()[-1],
        torch_problem=messages.printable(reply.err.strip().rpartition("\n")[2]) if reply.code else "",
        gpus=len(open_driver().visible()),
        cpus=host.usable_cpus(),
        has_cwd=os.path.isdir(ticket.cwd),
        reached=[f"{address}:{ticket.port}" for address, _ in reachable],
        tried=tried,
    )
    print(probe_link.NOTICE + messages.encode(found).decode(), flush=True)
    uplink = Uplink(ticket)
    uplink.listen(", ".join(tried))
    time.sleep(2 * AWAIT_DIAL)  # the job is cancelled once its port has been tried


if __name__ == "__main__":
    main()
