"""The event loop around the state machine: sockets, threads, processes and the clock."""

import contextlib
import json
import os
import queue
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable

import msgspec
import zmq

from hpc_session import __version__, processes, records
from hpc_session.coordinator.files import Files
from hpc_session.coordinator.job import Job
from hpc_session.coordinator.monitor.view import View
from hpc_session.coordinator.requests import Requests
from hpc_session.coordinator.state import NodeAppeared, Release, Send, State, WriteLog
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import addresses, messages, sockets
from hpc_session.schedulers.plan import Plan

_INHERITED = re.compile(r"(NCCL|RCCL|GLOO|FI|UCX)_.*")
_from_agent = msgspec.json.Decoder(messages.FromAgent).decode
_from_client = msgspec.json.Decoder(messages.FromClient).decode


class Loop:
    def __init__(self, record: records.Record, plan: Plan) -> None:
        self.record, self.plan, self.folder = record, plan, records.folder(record.name)
        self.state = State(plan, secrets.token_hex(16), time.monotonic())
        self.view = View(record.name, self.state)
        self.requests = Requests(self.state, self.view)
        self.job = Job(plan, self.folder)
        self.files = Files(record, plan.cwd, lambda text: self.post(lambda: self._note(text)))
        self.address = addresses.LOOPBACK if plan.here else "0.0.0.0"
        self.controller: subprocess.Popen[bytes] | None = None
        self.done = False
        self._posted: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._wake, self._waker = socket.socketpair()
        self._started = threading.Event()
        self._due = dict.fromkeys(("children", "report", "record"), 0.0)

    def post(self, action: Callable[[], None]) -> None:
        """Has another thread's result handled by the loop."""
        self._posted.put(action)
        self._waker.send(b".")

    def listen(self) -> bytes:
        """Returns the agents' ticket."""
        request, (public, secret) = self.plan.request, zmq.curve_keypair()
        self.socket = sockets.server(zmq.Context(), secret)
        with addresses.reserve(self.address, request.port_range) as holder:
            port = holder.getsockname()[1]
            if sys.platform != "linux":
                holder.close()
            self.socket.bind(f"tcp://{self.address}:{port}")
        records.write(self.folder / "key", public)
        self.record.address, self.record.process = f"tcp://{addresses.LOOPBACK}:{port}", records.Process.of(os.getpid())
        records.save(self.record)
        own = [addresses.LOOPBACK] if self.plan.here else [item.address for item in addresses.interfaces()]
        own = [address for address in own if not address.startswith("127.")] or own
        ticket = messages.Ticket(
            key=public.decode(),
            addresses=[request.advertise_address] if request.advertise_address and not self.plan.here else own,
            port=port,
            cwd=self.plan.cwd,
            env=dict(pair.split("=", 1) for pair in request.env),
            inherited={name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)},
            ranks_per_node=request.world_size if self.plan.here else None,
            port_range=request.port_range,
        )
        return messages.encode(ticket)

    def run(self, ticket: bytes) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda n, _: self.post(lambda: self.state.end(f"it got {signal.Signals(n).name}")))
        self.state.log(f"hpc_session {__version__}. {self.plan.choice}")
        threading.Thread(target=self._start_job, args=[ticket], daemon=True).start()
        poller = zmq.Poller()
        poller.register(self.socket, zmq.POLLIN)
        poller.register(self._wake.fileno(), zmq.POLLIN)
        while not self.done:
            try:
                self._turn(self._wake.fileno() in dict(poller.poll(int(self.state.interval * 1000))))
            except Exception as error:  # a fault of ours must still give the GPUs back
                traceback.print_exc()
                self.state.end(f"the coordinator failed ({error!r}); see {self.folder}/session.log")
                self._apply()
        self.files.close()

    def _turn(self, woken: bool) -> None:
        if woken:
            self._wake.recv(4096)
        while not self._posted.empty():
            self._posted.get()()
        with contextlib.suppress(zmq.Again):
            for _ in range(2000):
                self._receive(self.socket.recv_multipart(zmq.NOBLOCK))
        now = time.monotonic()
        self.state.step(now)
        self.requests.step(now)
        self._apply()
        self.view.observe(now, time.time())
        if not self.state.ending:
            self._chores(now)

    def _receive(self, frames: list[bytes]) -> None:
        now, peer = time.monotonic(), frames[0]
        is_agent = peer.startswith(b"agent-")
        if len(frames) != 4 or frames[1] != messages.VERSION:
            if is_agent:
                self.state.end(f"A node has another version of hpc_session. Install {__version__} there.", [])
            return self.state.send(peer, messages.Refused(f"This session runs hpc_session {__version__}."))
        try:
            if not is_agent:
                return self.requests.on_client(peer, frames[2], _from_client(frames[3]), now)
            message = _from_agent(frames[3])
        except msgspec.DecodeError as error:
            return self.state.send(peer, messages.Refused(f"Not understood: {error}"), frames[2])
        self.state.on_agent(peer, message, now)
        if isinstance(message, messages.Events):
            self.requests.on_events(message)

    def _apply(self) -> None:
        while effects := self.state.effects:
            self.state.effects = []
            for effect in effects:
                match effect:
                    case Send(peer, message, request):
                        self._send(peer, sockets.frames(message, request))
                    case WriteLog(rank, text):
                        self.files.log(rank, text)
                    case NodeAppeared():
                        self.job.poll_now.set()
                        threading.Thread(target=self._run_controller, daemon=True).start()
                    case Release():
                        threading.Thread(target=self._release, args=[effect], daemon=True).start()

    def _send(self, peer: bytes, frames: list[bytes]) -> None:
        try:
            self.socket.send_multipart([peer, *frames], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno == zmq.EHOSTUNREACH:
                self.state.on_unreachable(peer, time.monotonic())

    def _note(self, text: str) -> None:
        if text not in self.state.notes:
            self.state.notes.append(text)
            self.state.send(self.state.owner, messages.Notice(0, text))

    def _chores(self, now: float) -> None:
        due = [name for name, when in self._due.items() if now >= when]
        if "children" in due and self._started.is_set():
            self._due["children"] = now + 0.4
            if failure := self.job.failure(starting=not self.state.ranks):
                self.state.end(*failure)
        if "report" in due:
            self._due["report"] = now + 3
            if self.plan.request.report_to:
                self.files.report(self.view.snapshot(now))
        if "record" in due:
            self._due["record"] = now + 50  # also mends a damaged one
            self.files.save_record()

    # Threads

    def _start_job(self, ticket: bytes) -> None:
        try:
            self.job.start(ticket)
        except HpcSessionError as error:
            reason = str(error)
            self.post(lambda: self.state.end(reason))
        if self.job.id:
            self.view.job_id = self.record.job_id = self.job.id
            self.record.job_name = self.plan.job_name
            self.files.save_record()
        self._started.set()
        if self.job.id:
            self.job.watch(lambda status: self.post(lambda: self.state.on_job(status, time.monotonic())))

    def _run_controller(self) -> None:
        self.controller = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "hpc_session.coordinator.controller"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={name: value for name, value in os.environ.items() if not name.startswith("IPP_")}
            | {"IPYTHONDIR": str(self.folder / "ipython"), "OMP_NUM_THREADS": "1"},
            process_group=0,
        )
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError, ValueError):
            process.stdin.write(
                messages.encode({"address": self.address, "ports": self.plan.request.port_range}) + b"\n"
            )
            process.stdin.flush()
            info = json.loads(process.stdout.readline())
            self.post(lambda: self.state.on_controller(info, time.monotonic()))
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # unreaped, so that its pid stays ours to signal
        self.post(lambda: self.state.end(f"the ipyparallel controller died; see {self.folder}/session.log"))

    def _release(self, release: Release) -> None:
        reason, complaint = release.reason, ""
        try:
            self._started.wait()  # a submission under way must be cancelled too
            if release.hosts is not None:
                reason = self.job.explain(reason, release.hosts)
        finally:
            if self.controller:
                processes.signal_group(self.controller.pid)
            complaint = self.job.release()
            self.record.ended = reason + (f"\n{complaint}" if complaint else "")
            self.record.job_name = self.record.job_name if complaint else None
            self.files.log(None, f"ended: {self.record.ended}")
            self.files.save_record()
            self.files.report(None)
            self.files.remove_keys()
            self.post(lambda: setattr(self, "done", True))
