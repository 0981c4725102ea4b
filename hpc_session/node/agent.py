"""The agent's event loop: reports the node, starts its ranks, and relays between them and the coordinator."""

import os
import signal
import socket
import sys
import time

import msgspec
import zmq

from hpc_session import __version__
from hpc_session.errors import HpcSessionError
from hpc_session.node import host
from hpc_session.node.forker_handle import ForkerHandle
from hpc_session.node.gpus import open_driver
from hpc_session.node.rank_handle import RankHandle
from hpc_session.node.sampler import Sampler, Subject
from hpc_session.processes import kill_tree
from hpc_session.protocol import addresses, messages, sockets, timeouts
from hpc_session.protocol.stream import HEARTBEAT, Stream

SILENCE = timeouts.long(45)  # outlasts a network pause of 20 s and TCP's back-off after it
AFTER_DISCONNECT = 6
GREETING = 20
OLD_RANKS = 60  # how long new ranks wait for killed ones to give their GPUs back
GATHER = 0.05  # how long one rank's trace waits for the others', so that the coordinator wakes once for all
BACKLOG = 200  # with so many messages unacknowledged, the ranks' output waits in their pipes
_decode = msgspec.json.Decoder(messages.Packet[messages.ToAgent]).decode


class Agent:
    def __init__(self, ticket: messages.Ticket) -> None:
        self.ticket = ticket
        self.has_cwd = _settle_in(ticket)
        self.driver = open_driver()
        self.gpus = self.driver.visible()
        self.forker = ForkerHandle(max(1, host.usable_cpus() // (ticket.ranks_per_node or len(self.gpus) or 1)))
        self.sampler = Sampler(self.driver)
        self.ranks: dict[str, RankHandle] = {}
        self.store_pid: int | None = None
        self.epoch = 0
        self.dying: set[int] = set()
        self.next_spawn: tuple[messages.Spawn, float] | None = None  # and until when it waits for the dying
        self.events: list[tuple[int, messages.RankEvent]] = []
        self.first_event = self.beat_at = 0.0
        self.poller = zmq.Poller()
        self.running = True
        self.signal: int | None = None

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2):
            signal.signal(number, lambda number, _: setattr(self, "signal", number))
        try:
            self._connect()
            self._serve()
        finally:
            self._kill_ranks()
            self.forker.close()

    def _connect(self) -> None:
        context = zmq.Context()
        reachable = host.routes(self.ticket.addresses, self.ticket.port)
        for self.coordinator, self.via in reachable:
            self.socket = sockets.lasting_client(context, self.ticket.key, sockets.AGENT)
            self.stream: Stream[messages.FromAgent, messages.ToAgent] = Stream()
            self.socket.connect(f"tcp://{self.coordinator}:{self.ticket.port}")
            self._send(messages.Hello(socket.gethostname()))
            if self.socket.poll(GREETING * 1000):
                self.closures = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
                return
            self.socket.close()
        tried = ", ".join(address for address, _ in reachable)
        raise HpcSessionError(f"Something else answers on port {self.ticket.port} of {tried}. The session has ended.")

    def _serve(self) -> None:
        for source in (self.socket, self.closures, self.forker.channel.fileno()):
            self.poller.register(source, zmq.POLLIN)
        self.sampler.start()
        deadline = time.monotonic() + SILENCE
        while self.running:
            for rank in self.ranks.values():
                self.poller.register(rank.channel.fileno(), 0 if rank.is_closed or self._is_behind else zmq.POLLIN)
            ready = dict(self.poller.poll(int(1000 * GATHER) if self.events else 250))
            now = time.monotonic()
            self.first_event = self.first_event if self.events else now
            if self.closures in ready:
                self.closures.recv_multipart()
                deadline = min(deadline, now + AFTER_DISCONNECT)
            for rank in list(self.ranks.values()):
                self._hear_rank(rank, rank.channel.fileno() in ready, now)
            if self.forker.channel.fileno() in ready:
                self._hear_forker()
            while self.socket.poll(0):
                deadline = now + SILENCE
                self._hear_coordinator(self.socket.recv_multipart(), now)
            if self.next_spawn and (not self.dying or now > self.next_spawn[1]):
                self._spawn(self.next_spawn[0])
            if self.signal:
                self._leave(f"got {signal.Signals(self.signal).name}")
            if now > deadline:
                raise HpcSessionError("The coordinator is gone, so this agent gives the node back.")
            self._flush(now)

    @property
    def _is_behind(self) -> bool:
        return len(self.stream.unacknowledged) > BACKLOG

    def _send(self, message: messages.FromAgent) -> None:
        self.socket.send_multipart(sockets.frames(self.stream.send(message)))

    def _flush(self, now: float) -> None:
        more_traces = now - self.first_event < GATHER and any(rank.probed for rank in self.ranks.values())
        if self.events and not (more_traces and all(isinstance(event, messages.Traced) for _, event in self.events)):
            self._send(messages.Events(self.epoch, self.events))
            self.events = []
        while not self.sampler.results.empty():
            if isinstance(result := self.sampler.results.get(), messages.Fault) or not self._is_behind:
                self._send(result)
        if now - self.beat_at >= HEARTBEAT:
            self.beat_at = now
            self.socket.send_multipart(sockets.frames(self.stream.heartbeat()))

    def _leave(self, reason: str) -> None:
        self._send(messages.Goodbye(reason))
        self.socket.close(linger=1000)
        self.closures.close(linger=0)
        self.socket.context.term()
        raise HpcSessionError(f"The agent {reason}.")

    def _hear_coordinator(self, frames: list[bytes], now: float) -> None:
        if frames[0] != messages.VERSION:
            raise HpcSessionError(f"This node has hpc_session {__version__}. Install the notebook's version here.")
        message, replies = self.stream.receive(_decode(frames[-1]), now)
        for reply in replies:
            self.socket.send_multipart(sockets.frames(reply))
        match message:
            case messages.OpenStore(address):
                with addresses.reserve(address, self.ticket.port_range) as listener:
                    listener.listen(4096)
                    self.forker.fork(messages.Fork(None), [listener.fileno()])
                    self._send(messages.StoreOpen(listener.getsockname()[1]))
            case messages.Spawn() as spawn:
                # A new rank would find its GPU still full, or in exclusive use.
                self.dying = self.dying | {r.pid for r in self.ranks.values() if r.pid and r.spec.backend == "nccl"}
                self._kill_ranks()
                if self.events:
                    self._send(messages.Events(self.epoch, self.events))
                self.epoch, self.events, self.next_spawn = spawn.epoch, [], (spawn, now + OLD_RANKS)
            case messages.Orders(targets, order):
                for rank in self.ranks.values():
                    if targets is None or rank.spec.rank in targets:
                        rank.order(order, now)
            case messages.Exit():
                self.running = False

    def _spawn(self, spawn: messages.Spawn) -> None:
        self.next_spawn, configured = None, host.configured_for_nccl()
        defaults = {name: value for name, value in spawn.defaults.items() if name not in configured}
        controller = spawn.controller | {"interface": f"tcp://{self.coordinator}", "location": self.coordinator}
        chosen = self.ticket.env.get("OMP_NUM_THREADS", "")
        for spec in spawn.specs:
            spec.threads = int(chosen) if chosen.isdecimal() and int(chosen) else spec.threads
            spec.env["OMP_NUM_THREADS"] = str(spec.threads)
            rank = self.ranks[spec.identity] = RankHandle(spec)
            self.forker.fork(messages.Fork(spec, controller, defaults), rank.descriptors())
            rank.handed_over()

    def _hear_rank(self, rank: RankHandle, readable: bool, now: float) -> None:
        events = rank.receive() if readable else []
        if any(isinstance(event, messages.Progress) for event in events):
            self._update_sampler()
        self.events += [(rank.spec.rank, event) for event in [*events, *rank.overdue_stacks(now)]]
        rank.pass_orders_on()

    def _hear_forker(self) -> None:
        received = self.forker.channel.receive()
        if received is None:
            self._leave(f"lost the process that imports torch (status {self.forker.process.wait()})")
        for message in received or []:
            match message:
                case messages.Imported():
                    self._send(self._report(message))
                case messages.Forked("", pid):
                    self.store_pid = pid
                case messages.Forked(identity, pid) if identity in self.ranks:
                    self.ranks[identity].pid = pid
                    self.events.append((self.ranks[identity].spec.rank, messages.Spawned(pid)))
                case messages.Forked(_, pid):  # of ranks that a restart has replaced since
                    kill_tree(pid)
                case messages.Reaped(pid, code):
                    self.dying.discard(pid)
                    self._bury(pid, code)
        self._update_sampler()

    def _bury(self, pid: int, code: int) -> None:
        if code == -signal.SIGTERM:
            time.sleep(0.3)  # a scheduler signals us too, and then it is the job that ends, not one rank
        if self.signal:
            return
        if pid == self.store_pid:
            self._leave(f"lost the ranks' rendezvous store (status {code})")
        for rank in [rank for rank in self.ranks.values() if rank.pid == pid]:
            self.events += [(rank.spec.rank, event) for event in rank.last_events(code)]
            self._forget(rank)

    def _update_sampler(self) -> None:
        known = {subject.pid: subject for subject in self.sampler.subjects}
        subjects = []
        for rank in self.ranks.values():
            if rank.pid:
                subjects.append(known.get(rank.pid) or Subject(rank.spec.rank, rank.pid, None, False))
                subjects[-1].uuid, subjects[-1].on_gpu = rank.uuid, rank.spec.backend == "nccl"
        self.sampler.follow(subjects)

    def _report(self, imported: messages.Imported) -> messages.NodeReport:
        interfaces = addresses.interfaces()
        return messages.NodeReport(
            host=socket.gethostname(),
            alias=host.alias(),
            gpus=self.gpus,
            amd=self.driver.amd or "ROCm" in imported.versions,
            cpus=host.usable_cpus(),
            interfaces=interfaces,
            via=self.via,
            beside_coordinator=any(item.address == self.coordinator for item in interfaces),
            versions={"Python": sys.version.split()[0], "hpc_session": __version__, **imported.versions},
            gpu_build=imported.gpu_build,
            shm_bytes=host.shm_bytes(),
            has_cwd=self.has_cwd,
        )

    def _forget(self, rank: RankHandle) -> None:
        self.poller.register(rank.channel.fileno(), 0)
        rank.close()
        del self.ranks[rank.spec.identity]

    def _kill_ranks(self) -> None:
        for rank in list(self.ranks.values()):
            if rank.pid:
                kill_tree(rank.pid)
            self._forget(rank)


def _settle_in(ticket: messages.Ticket) -> bool:
    """Takes the notebook's variables and folder. Returns whether that folder exists here."""
    inherited = {name: os.fsdecode(value) for name, value in ticket.inherited.items()}
    # Schedulers and nvidia-smi number GPUs by bus; CUDA's own default is the fastest first.
    os.environ.update({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} | inherited | dict(os.environ) | ticket.env)
    try:
        os.chdir(ticket.cwd)
    except OSError:
        return False
    return True
