"""A real coordinator, over its real sockets, with simulated agents. No rank exists, so no cell's code travels."""

import contextlib
import os
import threading
import time
from unittest.mock import patch

import msgspec
import psutil
import zmq
from harness import until
from simulation import report

from benchmarks.measure import cpu_percent, head, megabytes, new_place, row, seconds, typical
from hpc_session import records
from hpc_session.client import registry
from hpc_session.client.launch import launch
from hpc_session.client.link import Link
from hpc_session.protocol import messages, sockets
from hpc_session.schedulers.plan import Plan
from hpc_session.settings.request import Request
from hpc_session.snapshot import GpuStatus

GPUS = 8
_decode = msgspec.json.Decoder(messages.ToAgent).decode
_RECENT = [messages.Op(number, "all_reduce", 1) for number in range(84, 100)]
_MOVING = messages.Trace()
_IN_STEP = messages.Trace([messages.GroupTrace("0", enqueued=99, recent=_RECENT)])
_WAITING = messages.Trace(
    [messages.GroupTrace("0", None, 100, True, messages.Op(100, "all_reduce", 1), 3, _RECENT)], still=3
)


class Agents(threading.Thread):
    def __init__(self, record, hosts):
        super().__init__(daemon=True)
        self.context, self.poller, self.ranks = zmq.Context(), zmq.Poller(), {}
        self.trace, self.ends, self.running = _MOVING, None, True
        for host in hosts:
            socket = sockets.client(self.context, (records.folder(record.name) / "key").read_text())
            socket.routing_id = f"agent-{host}".encode()
            socket.connect(record.address)
            for message in (messages.Hello(host), report(host, GPUS)):
                socket.send_multipart(sockets.frames(message))
            self.poller.register(socket, zmq.POLLIN)

    def run(self):
        due, gpu = 0, GpuStatus(uuid="GPU-" + "0" * 36, name="simulated", utilization=90, memory_used=1, memory_total=9)
        while self.running:
            for socket, _ in self.poller.poll(20):
                self._obey(socket, _decode(socket.recv_multipart()[-1]))
            if cell := self.ends:
                self.ends = None
                for socket, ranks in self.ranks.items():
                    self._tell(
                        socket, [rank for rank in ranks if rank in cell[1]], messages.Finished(cell[0], _IN_STEP)
                    )
            if time.monotonic() > due:
                due = time.monotonic() + 0.5
                for socket, ranks in self.ranks.items():
                    socket.send_multipart(
                        sockets.frames(messages.Readings([messages.Reading(n, 99, gpu) for n in ranks]))
                    )
        self.context.destroy(linger=0)

    def _tell(self, socket, ranks, event):
        socket.send_multipart(sockets.frames(messages.Events(1, [(rank, event) for rank in ranks])))

    def _obey(self, socket, message):
        match message:
            case messages.Ping():
                socket.send_multipart(sockets.frames(messages.Readings([])))
            case messages.OpenStore():
                socket.send_multipart(sockets.frames(messages.StoreOpen(1)))
            case messages.Spawn(_, specs):
                self.ranks[socket] = [spec.rank for spec in specs]
                self._tell(socket, self.ranks[socket], messages.Progress("ready"))
            case messages.Orders(ranks, order):
                event = {
                    messages.Probe: messages.Traced(self.trace),
                    messages.Cut: messages.Finished(getattr(order, "cell", 0), _WAITING, kind="secondary"),
                    messages.Recover: messages.Recovered(_IN_STEP, []),
                }[type(order)]
                skipping = [0] if self.trace is _WAITING and isinstance(order, messages.Probe) else []
                self._tell(socket, [rank for rank in ranks or self.ranks[socket] if rank not in skipping], event)


@contextlib.contextmanager
def _session(nodes):
    with new_place() as place, patch.dict(os.environ, place.env):
        hosts, request = [f"gpu{number}" for number in range(nodes)], Request(gpus=nodes * GPUS)
        record = launch(
            "large", request, Plan(request=request, scheduler="ssh", choice="", cwd="/", agent="", hosts=hosts)
        )
        agents = Agents(record, hosts)
        agents.start()
        try:
            with Link(record) as link:
                link.ask(messages.Attach(), messages.Done)
                yield link, agents, [psutil.Process(record.process.pid)]
        finally:
            agents.running = False
            registry.stop(record)


def _outcome(link):
    while not (found := [message for message in link.pushed if isinstance(message, messages.Outcome)]):
        assert link.socket.poll(120_000)
        link.collect()
    link.pushed.clear()
    return found[0]


def _measure(nodes):
    began = time.perf_counter()
    with _session(nodes) as (link, agents, process):
        until(lambda: link.snapshot().state == "ready", 300)
        ready = time.perf_counter() - began

        def empty_cell():
            agents.ends = link.ask(messages.Begin(None, 1), messages.Begun).cell, range(nodes * GPUS)
            assert _outcome(link).status == "ok"

        def deadlock():
            agents.trace, agents.ends = _WAITING, (cell, [0])
            assert "rank 0 finished the cell without it" in _outcome(link).text

        empty, cell = typical(empty_cell), link.ask(messages.Begin(None, 1), messages.Begun).cell
        load, snapshot = cpu_percent(process, lambda: time.sleep(10)), typical(link.snapshot)
        times = (f"{value:.2f}" for value in (ready, empty, snapshot, seconds(deadlock)))
        row(f"{nodes} x {GPUS}", *times, f"{load:.0f}", f"{megabytes(process):.0f}")


def main():
    sockets.allow_many()
    head("agents x GPUs", "ready, s", "a cell's checks, s", "a snapshot, s", "a deadlock found, s", "% of a core", "MB")
    for nodes in (8, 64, 512):
        _measure(nodes)
