"""The event loop around the core: sockets, threads, processes and the clock."""

import contextlib
import functools
import json
import math
import os
import queue
import secrets
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import zmq

from hpc_session import __version__
from hpc_session.coordinator.allocation import Job
from hpc_session.coordinator.core import events, exit_reasons
from hpc_session.coordinator.core.coordinator import Coordinator
from hpc_session.coordinator.core.events import Ending
from hpc_session.coordinator.core.states import SessionState
from hpc_session.coordinator.file_writer import Files
from hpc_session.coordinator.network import Network
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import messages, signals
from hpc_session.schedulers.plan import Plan
from hpc_session.storage import records
from hpc_session.transport import addresses, sockets
from hpc_session.util import processes

_from_agent = msgspec.json.Decoder(messages.Packet[messages.FromAgent]).decode
_from_client = msgspec.json.Decoder(messages.FromClient | messages.Packet[messages.FromNotebook]).decode
_CHORES = {
    "children": 0.4,
    "events": 0.5,
    "report": 3,
    "transcripts": 2,
    "record": records.REFRESH,
}  # seconds between each
_SAVE_OUTPUT_EVERY = 60  # of a cell that still runs
_OTHER_VERSION = f"This session runs hpc_session {__version__}. Use that version, or stop it and start a new one."
_SLEPT = 5.0  # a longer turn of the loop means that this process was suspended


class Loop:
    def __init__(self, record: records.Record, plan: Plan) -> None:
        self.record, self.plan, self.folder = record, plan, records.folder(record.name)
        self.core = Coordinator(record.name, plan, secrets.token_hex(16), time.monotonic())
        self.job = Job(plan, self.folder)
        self.files = Files(record, plan.cwd, self.post)
        self.controller: subprocess.Popen[bytes] | None = None
        self._posted: queue.SimpleQueue[events.Event] = queue.SimpleQueue()
        self._wake, self._waker = socket.socketpair()
        self._started, self._released = threading.Event(), threading.Event()
        self._due = dict.fromkeys(_CHORES, 0.0)
        self._events_written = 0
        self._saved: dict[str, object] = {}  # the version of each transcript's file
        self._turned = time.monotonic()

    def post(self, event: events.Event) -> None:
        """From another thread, or a signal's handler."""
        self._posted.put(event)
        self._waker.send(b".")

    def listen(self) -> bytes:
        """Returns the agents' ticket."""
        public, secret = zmq.curve_keypair()
        self.socket = sockets.server(zmq.Context(), secret)
        self.socket.bind(f"tcp://{addresses.LOOPBACK}:*")
        self.record.address = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        port = int(self.record.address.rpartition(":")[2])
        self.network = Network(self.plan, public.decode(), port, self.job.first_host)
        records.write(self.folder / "key", public)
        self.record.process = records.Process.of(os.getpid())
        records.save(self.record)
        return messages.encode(self.network.ticket())

    def run(self, ticket: bytes) -> None:
        signals.handle(lambda number, _: self.post(messages.Signalled(signals.name_of(number))))
        self.files.log(None, f"hpc_session {__version__}. {self.plan.choice}")
        self._in_thread(lambda: self._run_job(ticket))
        self._in_thread(self._answer_doors)
        poller = zmq.Poller()
        poller.register(self.socket, zmq.POLLIN)
        poller.register(self._wake.fileno(), zmq.POLLIN)
        while not self._released.is_set():
            try:
                self._turn(self._wake.fileno() in dict(poller.poll(math.ceil(self.core.interval * 1000))))
            except Exception as error:  # a fault of ours must still give the GPUs back
                self._handle(self._failure(error))
        self._write_events()
        self.files.close()

    def _failure(self, error: Exception) -> events.Crashed:
        traceback.print_exc()
        return events.Crashed(Ending(exit_reasons.coordinator_failed(error, self.folder)))

    def _turn(self, woken: bool) -> None:
        before, self._turned = self._turned, time.monotonic()
        if self._turned - before > _SLEPT:
            self._handle(events.Slept(self._turned - before))
        if woken:
            self._wake.recv(4096)
        while not self._posted.empty():
            self._handle(self._posted.get())
        for _ in range(2000):
            if not sockets.has_message(self.socket):
                break
            self._receive(*self.socket.recv_multipart())
        self._handle(events.Tick(time.time()))
        if self.core.session.state is not SessionState.ENDED:
            self._chores(time.monotonic())

    def _receive(self, peer: bytes, *frames: bytes) -> None:
        version, request, body = frames if len(frames) == 3 else (b"", b"", b"")
        is_agent = peer.startswith(sockets.AGENT)
        try:
            message: Any = _from_agent(body) if is_agent else _from_client(body)
        except msgspec.DecodeError as error:
            self.files.log(None, f"a message of {version!r:.40} was not understood: {error}")
            return self._turn_away(peer, request, is_agent)
        if version != (messages.BASIC_VERSION if isinstance(message, messages.Basic) else messages.VERSION):
            self._turn_away(peer, request, is_agent)
        elif is_agent:
            self._handle(events.AgentPacket(peer, message))
        elif isinstance(message, messages.Packet):
            self._handle(events.NotebookPacket(peer, message))
        else:
            if isinstance(message, messages.GetSnapshot):  # `start` decides by its `attached` whose ranks to replace
                self._handle(events.CheckNotebook())
            self._handle(events.Requested(peer, request, message))

    def _turn_away(self, peer: bytes, request: bytes, is_agent: bool) -> None:
        if is_agent:
            self._send(events.Send(peer, messages.Packet(1, 0, message=messages.Exit())))
            self._handle(Ending(f"A node has another version of hpc_session. Install {__version__} there.", True))
        else:
            self._send(events.Send(peer, messages.Refused(_OTHER_VERSION), request))

    def _handle(self, event: events.Event) -> None:
        effects = deque(self.core.handle(event, time.monotonic()))
        while effects:
            match effect := effects.popleft():
                case events.Send() if not self._send(effect):
                    effects += self.core.handle(events.Unreachable(effect.peer), time.monotonic())
                case events.WriteLog(rank, text):
                    self.files.log(rank, text)
                case events.NodeAppeared():
                    self.job.poll_now.set()
                    self._in_thread(self._run_controller)
                case events.PollJob(after_signal):
                    self._in_thread(functools.partial(self._poll_job, after_signal))
                case events.SaveOwner(owner) if owner != self.record.owner:
                    self.record.owner, self.record.notebook = owner, owner.path or owner.kernel
                    self.files.save_record()
                case events.Release(ending):
                    with self.core.session.sparing_the_job():
                        self._save_transcripts(time.monotonic(), is_final=True)
                    self._in_thread(functools.partial(self._release, ending))

    def _send(self, send: events.Send) -> bool:
        """Returns whether the peer is connected. What a full queue drops, its stream sends again."""
        try:
            self.socket.send_multipart([send.peer, *sockets.frames(send.message, send.request)], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True

    def _chores(self, now: float) -> None:
        due = [name for name, when in self._due.items() if now >= when]
        self._due |= {name: now + _CHORES[name] for name in due}
        if "children" in due and self._started.is_set():
            session = self.core.session
            has_silent_node = bool(session.nodes.silent(self.core.clock(now)))
            if ending := self.job.failure(not session.roster, has_silent_node):
                self._handle(ending)
        if "events" in due:
            self._write_events()
        if "report" in due and self.plan.request.report_to:
            with self.core.session.sparing_the_job():
                self.files.report(self.core.view.snapshot(self.core.clock(now)))
        if "transcripts" in due:
            self._save_transcripts(now)
        if "record" in due:  # shows other hosts that the session lives, and replaces a damaged record
            self.files.save_record()

    def _save_transcripts(self, now: float, is_final: bool = False) -> None:
        kept = self.core.session.transcripts
        if is_final and not kept.last:
            self.files.save_transcript(records.LAST_CELL, messages.Transcript(is_final=True))
        for name, transcript in ((records.LAST_CELL, kept.last), (records.BEFORE_END, kept.before_end)):
            if transcript:
                version = is_final, transcript.head.cell, transcript.head.outcome or now // _SAVE_OUTPUT_EVERY
                if self._saved.get(name) != version:
                    self._saved[name] = version
                    self.files.save_transcript(name, transcript.whole(self.core.clock(now), is_final))

    def _write_events(self) -> None:
        if self._events_written != (log := self.core.event_log).changes:
            self._events_written = log.changes
            with self.core.session.sparing_the_job():
                self.files.save_events(log.render(time.time()))

    # Threads

    def _in_thread(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except HpcSessionError as error:
                self.post(Ending(str(error)))
            except Exception as error:
                self.post(self._failure(error))

        threading.Thread(target=guarded, daemon=True).start()

    def _run_job(self, ticket: bytes) -> None:
        try:
            self.job.start(ticket)
        finally:
            if self.job.id:
                self.record.job_id, self.record.job_name = self.job.id, self.job.name
                self.files.save_record()
                self.post(events.JobSubmitted(self.job.id))
            self._started.set()
        if self.job.id:
            self.job.watch(self.post)

    def _answer_doors(self) -> None:
        session = self.core.session

        def joined() -> list[str] | None:
            is_over = session.launcher.epoch or session.state is SessionState.ENDED
            return None if is_over else [node.host for node in list(session.nodes.by_peer.values())]

        self.network.answer_doors(self.folder, joined, lambda text: self.files.log(None, text))

    def _poll_job(self, after_signal: bool) -> None:
        self.post(self.job.status_after_signal() if after_signal else self.job.status())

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
            self.network.open_to(info := json.loads(process.stdout.readline()))
            self.post(events.ControllerStarted(info))
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # unreaped, so that its pid stays ours to signal
        self.post(Ending(exit_reasons.controller_died(self.folder)))

    def _release(self, ending: Ending) -> None:
        self.record.epilogue = messages.printable(ending.epilogue)
        reason, complaint = ending.reason, "Its job could not be cancelled; `hpc-ddp stop` tries again."
        try:
            self.job.hurry()
            self._started.wait()  # a submission under way must be cancelled too
            if ending.is_failure:
                reason = self.job.explain(ending)
        finally:
            try:
                if self.controller:
                    processes.signal_group(self.controller.pid)
                complaint = self.job.release()
                self.network.close()
            finally:
                self._finish(reason, complaint)

    def _finish(self, reason: str, complaint: str) -> None:
        reason = exit_reasons.with_next_step(reason)
        self.record.ended = messages.printable(f"{reason}\n{complaint}" if complaint else reason)
        self.record.job_name = self.record.job_name if complaint else None
        self.files.log(None, f"ended: {self.record.ended}\n{self.record.epilogue}".rstrip())
        self.files.save_record()
        self.files.report(None)
        self.files.remove_keys()
        self._released.set()
        self._waker.send(b".")
