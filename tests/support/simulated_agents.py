"""A real coordinator, over its real sockets, with simulated agents. No rank exists, so no cell's code travels."""

import contextlib
import os
import threading
import time
from unittest.mock import patch

import msgspec
import zmq
from simulation import report

from hpc_session.client import registry
from hpc_session.client.launch import launch
from hpc_session.protocol import agent_link, messages, rank_link, traces
from hpc_session.protocol.request import Request
from hpc_session.schedulers.plan import Commands, Plan
from hpc_session.snapshot import GpuStatus
from hpc_session.storage import records
from hpc_session.transport import sockets
from hpc_session.transport.stream import Stream

GPUS = 8
_decode = msgspec.json.Decoder(messages.Packet[agent_link.ToAgent]).decode
_RECENT = [traces.Op(number, "all_reduce", 1) for number in range(84, 100)]
_MOVING = traces.Trace(cell=10**9)
_IN_STEP = traces.Trace([traces.GroupTrace("0", enqueued=99, recent=_RECENT)])
WAITING = traces.Trace(
    [traces.GroupTrace("0", None, 100, True, traces.Op(100, "all_reduce", 1), 3, _RECENT)], still=3, cell=10**9
)


class Agents(threading.Thread):
    def __init__(self, record, hosts):
        super().__init__(daemon=True)
        self.context, self.poller, self.ranks, self.streams = zmq.Context(), zmq.Poller(), {}, {}
        self.trace, self.ends, self.running = _MOVING, None, True
        for host in hosts:  # ZeroMQ's own thread makes all these connections at once
            socket = sockets.lasting_client(
                self.context, (records.folder(record.name) / "key").read_text(), sockets.AGENT
            )
            socket.connect(record.address)
            self.streams[socket] = Stream()
            for message in (agent_link.Hello(host), report(host, GPUS)):
                self._send(socket, message)
            self.poller.register(socket, zmq.POLLIN)

    def run(self):
        due, gpu = 0, GpuStatus(uuid="GPU-" + "0" * 36, name="simulated", utilization=90, memory_used=1, memory_total=9)
        while self.running:
            for socket, _ in self.poller.poll(20):
                self._obey(socket, self.streams[socket].receive(_decode(socket.recv_multipart()[-1]), 0)[0])
            if cell := self.ends:
                self.ends = None
                for socket, ranks in self.ranks.items():
                    self._tell(
                        socket, [rank for rank in ranks if rank in cell[1]], rank_link.Finished(cell[0], _IN_STEP)
                    )
            if time.monotonic() > due:
                due = time.monotonic() + 0.5
                for socket in self.streams:
                    self._send(
                        socket,
                        agent_link.Readings([agent_link.Reading(n, 99, gpu) for n in self.ranks.get(socket, ())]),
                    )
        self.context.destroy(linger=0)

    def _send(self, socket, message):
        socket.send_multipart(sockets.frames(self.streams[socket].send(message)))

    def _tell(self, socket, ranks, event):
        self._send(socket, agent_link.Events(1, [(rank, event) for rank in ranks]))

    def _obey(self, socket, message):
        match message:
            case agent_link.OpenStore():
                self._send(socket, agent_link.StoreOpen(1))
            case agent_link.Spawn(_, specs):
                self.ranks[socket] = [spec.rank for spec in specs]
                self._tell(socket, self.ranks[socket], rank_link.Progress("ready"))
            case agent_link.Orders(ranks, order):
                event = {
                    rank_link.Probe: rank_link.Traced(self.trace),
                    rank_link.PrepareAbort: rank_link.AbortPrepared(getattr(order, "cell", 0)),
                    rank_link.Abort: rank_link.Finished(getattr(order, "cell", 0), WAITING, kind="secondary"),
                    rank_link.Recover: rank_link.Recovered(_IN_STEP, []),
                }[type(order)]
                skipping = [0] if self.trace is WAITING and isinstance(order, rank_link.Probe) else []
                self._tell(socket, [rank for rank in ranks or self.ranks[socket] if rank not in skipping], event)


@contextlib.contextmanager
def large_session(place, nodes):
    """Yields its record and its agents."""
    with patch.dict(os.environ, place.env):
        hosts, request = [f"gpu{number}" for number in range(nodes)], Request(gpus=nodes * GPUS)
        plan = Plan(request=request, scheduler="ssh", cwd="/", hosts=hosts, launch=Commands({}, ""))
        agents = Agents(record := launch("large", request, plan), hosts)
        agents.start()
        try:
            yield record, agents
        finally:
            agents.running = False
            registry.stop(record, now=True)
