"""A real coordinator, over its real sockets, with simulated agents. No rank exists, so no cell's code travels."""

import time

import psutil
from harness import until
from simulated_agents import GPUS, WAITING, large_session

from benchmarks.measure import cpu_percent, head, megabytes, new_place, row, seconds, typical
from hpc_session.client.link import Link, decode
from hpc_session.protocol import client_link, outcomes
from hpc_session.transport import sockets
from hpc_session.transport.stream import Stream


def _measure(nodes):
    began, stream = time.perf_counter(), Stream()
    with (
        new_place() as place,
        large_session(place, nodes) as (record, agents),
        Link(record) as link,
        Link(record) as viewer,
    ):
        link.ask(client_link.Attach(), client_link.Done)
        until(lambda: viewer.snapshot().state == "ready", 300)
        ready, process = time.perf_counter() - began, [psutil.Process(record.process.pid)]

        def hear(kind):
            while link.socket.poll(120_000):
                if isinstance(message := stream.receive(decode(link.socket.recv_multipart()[-1]), 0)[0], kind):
                    return message
            raise TimeoutError(kind)

        def begin():
            link.socket.send_multipart(sockets.frames(stream.send(client_link.BeginCell(None, 1))))
            return hear(client_link.CellAccepted).cell

        def empty_cell():
            agents.ends = begin(), range(nodes * GPUS)
            assert hear(outcomes.Outcome).status == "ok"

        def deadlock():
            agents.trace, agents.ends = WAITING, (cell, [0])
            assert "rank 0 finished the cell without it" in hear(outcomes.Outcome).text

        empty, cell = typical(empty_cell), begin()
        load, snapshot = cpu_percent(process, lambda: time.sleep(10)), typical(viewer.snapshot)
        times = (f"{value:.2f}" for value in (ready, empty, snapshot, seconds(deadlock)))
        row(f"{nodes} x {GPUS}", *times, f"{load:.0f}", f"{megabytes(process):.0f}")


def main():
    sockets.allow_many()
    head("agents x GPUs", "ready, s", "a cell's checks, s", "a snapshot, s", "a deadlock found, s", "% of a core", "MB")
    for nodes in (8, 64, 512):
        _measure(nodes)
