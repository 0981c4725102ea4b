"""What `doctor --probe` runs on each node. It writes what it finds to the node's log, and waits at a door."""

import os
import socket
import sys
import time

import msgspec

from hpc_session import __version__
from hpc_session.node import host
from hpc_session.node.gpus import open_driver
from hpc_session.protocol import messages, probe_link
from hpc_session.schedulers import command_runner
from hpc_session.transport.tunnel.uplink import AT_THE_DOOR, Uplink

_ASK_TORCH = "import torch; print(torch.__version__)"


def main() -> None:
    ticket = msgspec.json.decode(sys.stdin.buffer.read(), type=messages.Ticket)
    os.environ.update(ticket.env)
    reachable, tried = host.routes(ticket.addresses, ticket.port)
    reply = command_runner.run([sys.executable, "-P", "-c", _ASK_TORCH], 300, env=os.environ)
    found = probe_link.Findings(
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
    uplink.open_door(", ".join(tried))
    time.sleep(2 * AT_THE_DOOR)  # the job is cancelled once the door has been tried


if __name__ == "__main__":
    main()
