"""A real coordinator, over its real sockets, with simulated agents. No rank exists, so no cell's code travels."""

import time

import msgspec
import psutil
from harness import until
from simulated_agents import GPUS, WAITING, large_session

from benchmarks.measure import cpu_percent, head, megabytes, new_place, row, seconds, typical
from hpc_session.client.link import Link
from hpc_session.protocol import client_link, messages, outcomes
from hpc_session.transport import sockets
from hpc_session.transport.stream import Stream

_decode = msgspec.json.Decoder(messages.Packet[client_link.ToNotebook]).decode


def _measure(nodes):
    began, stream = time.perf_counter(), Stream()
    with (
        new_place() as place,
        large_session(place, nodes) as (record, agents),
        Link(record, sockets.NOTEBOOK) as link,
        Link(record) as viewer,
    ):
        link.ask(client_link.Attach(), client_link.Done)
        until(lambda: viewer.snapshot().state == "ready", 300)
        ready, process = time.perf_counter() - began, [psutil.Process(record.process.pid)]

        def hear(kind):
            while link.socket.poll(120_000):
                _, request, body = link.socket.recv_multipart()
                if not request and isinstance(message := stream.receive(_decode(body), 0)[0], kind):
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
            assert hear(outcomes.Outcome).kind == "deadlock"

        empty, cell = typical(empty_cell), begin()
        load, snapshot = cpu_percent(process, lambda: time.sleep(10)), typical(viewer.snapshot)
        times = (f"{value:.2f}" for value in (ready, empty, snapshot, seconds(deadlock)))
        row(f"{nodes} x {GPUS}", *times, f"{load:.0f}", f"{megabytes(process):.0f}")


def main():
    sockets.allow_many()
    head("agents x GPUs", "ready, s", "a cell's checks, s", "a snapshot, s", "a deadlock found, s", "% of a core", "MB")
    for nodes in (8, 64, 512):
        _measure(nodes)
