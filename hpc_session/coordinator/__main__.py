"""Starts a coordinator. The record and the plan come on standard input; standard output closes once it listens."""

import os
import sys

import msgspec

from hpc_session import records
from hpc_session.coordinator.loop import Loop
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import sockets
from hpc_session.schedulers.plan import Plan


def main() -> None:
    record, plan = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[records.Record, Plan])
    if os.fork():  # a kernel's restart kills the kernel's descendants
        return
    sockets.allow_many()
    loop = Loop(record, plan)
    try:
        ticket = loop.listen()
    except HpcSessionError as error:
        return print(error, flush=True)
    os.dup2(2, 1)
    loop.run(ticket)


if __name__ == "__main__":
    main()
    os._exit(0)
