"""This process's hold on a session. While its connection is open, the session counts as having a notebook."""

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import zmq

from hpc_session import records
from hpc_session.client import registry
from hpc_session.client.engines import Engines
from hpc_session.client.execution import Execution
from hpc_session.client.link import Ended, Link, Refusal
from hpc_session.client.output import frontend
from hpc_session.client.output.cell_output import CellOutput
from hpc_session.client.output.widgets import Widgets
from hpc_session.errors import HpcSessionError, Interrupted
from hpc_session.protocol import messages
from hpc_session.snapshot import Snapshot
from hpc_session.units import parse_ranks
from hpc_session.wording import count, some

Ranks = int | str | Sequence[int] | None
MAX_CODE = 8 << 20


@dataclass
class Journal:
    """What `export` is made from."""

    cells: list[tuple[str, list[int] | None]] = field(default_factory=list)
    pushed: set[str] = field(default_factory=set)
    scripts: list[str] = field(default_factory=list)
    interrupted: list[str] = field(default_factory=list)
    used_cpu_side: bool = False  # whether ranks on GPUs have passed CPU tensors to a collective
    is_partial: bool = False  # the ranks ran cells before this kernel attached


class Attachment:
    def __init__(self, record: records.Record) -> None:
        self.record, self.journal = record, Journal()
        self.link = Link(record)
        self.closed = False
        self._lock = threading.RLock()  # the sockets are the running cell's, and otherwise the pump's
        self._engines: Engines | None = None
        self._widgets = Widgets(self._to_rank)
        self._unnamed = 0
        try:
            self._attach()
        except BaseException:
            self.link.socket.close()
            raise
        threading.Thread(target=self._pump, name="hpc-session", daemon=True).start()

    def _attach(self) -> None:
        for patience in (0.1, 0.4, None):  # a kernel that has only just died may still seem to be connected
            try:
                self.link.ask(messages.Attach(), messages.Done)
                return
            except Refusal:
                if patience is None:
                    raise
                time.sleep(patience)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self.link.socket.close()
            self._drop_engines()

    def _drop_engines(self) -> None:
        if self._engines:
            self._engines.close()
        self._engines = None

    def _require_open(self) -> None:
        self.link.require_alive()
        if self.closed:
            raise HpcSessionError(f"Session {self.record.name} is no longer attached here. Attach to it again.")

    def _pump(self) -> None:
        """Between cells: relays widgets, and passes on warnings."""
        while not self.closed and records.is_live(self.record):
            time.sleep(0.03 if self._widgets.comms else 1)
            with self._lock, contextlib.suppress(HpcSessionError, zmq.ZMQError):
                for event in self._engines.receive() if self._engines else ():
                    self._widgets.take_between_cells(event)
                self.link.collect()
                while self.link.pushed:
                    if isinstance(message := self.link.pushed.popleft(), messages.Notice) and not message.cell:
                        frontend.say(message.text, "stderr")

    def _to_rank(self, rank: int, kind: str, content: dict[str, Any], buffers: list[Any]) -> None:
        with self._lock:
            if self._engines:
                self._engines.send(rank, kind, content, buffers)

    def snapshot(self) -> Snapshot:
        return registry.snapshot(self.record, 60)

    def wait_until_started(self) -> Snapshot:
        """Shows progress. Raises if the session ends instead."""
        line, last = frontend.StatusLine(), None
        try:
            with Link(self.record) as link:
                while (snapshot := link.snapshot()).state in ("queued", "starting"):
                    job = f"Job {snapshot.job_id}. " if snapshot.job_id else ""
                    if snapshot.state == "queued" and job and (stage := snapshot.reason.partition(";")[0]) != last:
                        line.erase()
                        frontend.say(job + snapshot.verdict)  # kept, since it explains the wait
                        last = stage
                    line.draw(snapshot.verdict if job or snapshot.state != "queued" else "Submitting", every=0)
                    time.sleep(0.25 if snapshot.state == "queued" else 0.04)
        except Ended as ended:
            raise HpcSessionError(f"The session could not start: {ended.reason}") from None
        finally:
            line.erase()
        return snapshot

    def announce(self, snapshot: Snapshot, already_said: Sequence[str] = ()) -> None:
        for note in snapshot.notes:
            if note not in already_said:
                frontend.say(note, "stderr")
        hosts, ranks = dict.fromkeys(rank.host for rank in snapshot.ranks), len(snapshot.ranks)
        what = (
            f"{count(ranks, 'rank')} on {count(ranks, 'GPU')}" if snapshot.unit == "GPU" else count(ranks, "CPU rank")
        )
        frontend.say(f"Session {snapshot.name} is ready: {what}, verified over {snapshot.backend}, on {some(hosts)}.")

    def engines(self) -> Engines:
        with self._lock:
            self._require_open()
            while not self._engines:
                try:
                    self._engines = Engines(self.link.ask(messages.GetEngines(), messages.EngineList))
                except Refusal:
                    self.announce(self.wait_until_started())
            return self._engines

    def select(self, ranks: Ranks, option: str = "--ranks") -> list[int] | None:
        if ranks is None:
            return None
        text = ",".join(map(str, ranks)) if isinstance(ranks, Sequence) and not isinstance(ranks, str) else str(ranks)
        try:
            return parse_ranks(text, len(self.engines().identities))
        except ValueError as error:
            raise HpcSessionError(f"{option} {text[:100]}: {error}.") from None

    def run_code(self, code: str, ranks: Ranks = None, show: Ranks = None, name: str = "", first_line: int = 1) -> None:
        if len(code) > MAX_CODE:
            raise HpcSessionError("This cell is over 8 MB. Send data with push, or in a file.")
        targets, self._unnamed = self.select(ranks), self._unnamed + (not name)
        request = {"code": messages.printable(code), "name": name or f"run {self._unnamed}", "first_line": first_line}
        try:
            self._execute(request, (), targets, self.select(show, "--show"))
        except Interrupted:
            self.journal.interrupted.append(code)
            raise
        self.journal.cells.append((code, targets))

    def call(
        self, name: str, targets: list[int] | None = None, buffers: Sequence[Any] = (), **arguments: Any
    ) -> dict[int, tuple[Any, list[bytes]]]:
        """One of the engine's calls, supervised like a cell. Returns each rank's value and buffers."""
        return self._execute({"call": name, "arguments": arguments}, buffers, targets, None)

    def _execute(
        self, request: dict[str, Any], buffers: Sequence[Any], targets: list[int] | None, show: list[int] | None
    ) -> dict[int, tuple[Any, list[bytes]]]:
        told = False
        with self._lock:
            while True:
                engines = self.engines()
                ranks = list(range(len(engines.identities))) if targets is None else targets
                shown = [rank for rank in ranks if show is None or rank in show]
                labelled = len(engines.identities) > 1 and (show is None or len(shown) > 1)
                output = CellOutput(shown, labelled, records.folder(self.record.name))
                execution = Execution(self.link, engines, self._widgets, output, ranks)
                try:
                    execution.run(
                        messages.Begin(targets, engines.epoch), request, buffers, shown if show else shown[:1]
                    )
                    self.journal.used_cpu_side |= execution.used_cpu_side
                    return execution.results
                except Refusal as refusal:
                    if refusal.kind == "final":
                        raise
                    if refusal.kind == "restarted":
                        self._drop_engines()
                        self.journal = Journal()
                        frontend.say("The ranks were restarted, so their variables are gone.", "stderr")
                        continue
                    if not told:
                        frontend.say(f"{refusal} Waiting; `%hpc_ddp interrupt` would end it.", "stderr")
                    told = True
                try:
                    time.sleep(0.2)
                except KeyboardInterrupt:
                    raise Interrupted("This cell never started; the earlier one goes on.") from None

    def consult(self, kind: str, content: dict[str, Any], patience: float = 1.0) -> dict[str, Any] | None:
        """Rank 0's reply to a request such as completion, or None if it is busy."""
        with self._lock, contextlib.suppress(HpcSessionError):
            self._require_open()
            if self.link.snapshot(patience).state != "ready":
                return None
            info = self.link.ask(messages.GetEngines(), messages.EngineList, patience)
            engines = self._engines if self._engines and self._engines.epoch == info.epoch else Engines(info)
            sent, deadline = engines.send(0, kind, content), time.monotonic() + patience
            try:
                while engines.requests.poll(max(0, int(1000 * (deadline - time.monotonic())))):
                    for event in engines.receive():
                        if event.parent == sent and event.kind.endswith("_reply"):
                            return event.content
                        self._widgets.take_between_cells(event)
            finally:
                if engines is not self._engines:
                    engines.close()
        return None

    def restart(self) -> Snapshot:
        with self._lock:
            self._require_open()
            self.link.ask(messages.Restart(), messages.Done)
            self._drop_engines()
            self.journal = Journal()
            return self.wait_until_started()
