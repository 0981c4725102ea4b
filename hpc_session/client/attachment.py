"""This process's hold on a session. While its connection is open, the session counts as having a notebook."""

import contextlib
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from hpc_session.client import frontend, link, owner, registry, sigint
from hpc_session.client.cells import background
from hpc_session.client.cells.background import OnRun, Submitted
from hpc_session.client.cells.cell_run import CellRun, Completion, Submission
from hpc_session.client.commands import end_settings, profiling, wait
from hpc_session.client.connection import Connection
from hpc_session.client.env_watcher import Lookout
from hpc_session.client.link import Ended, Link, Refusal
from hpc_session.client.output.cell_output import CellOutput
from hpc_session.client.output.live_line import LiveLine
from hpc_session.client.stdin import keyboard
from hpc_session.client.stdin.prompts import Prompts
from hpc_session.errors import CellError, HpcSessionError, Interrupted
from hpc_session.protocol import cell_link, messages
from hpc_session.snapshot import Snapshot
from hpc_session.storage import records
from hpc_session.util.units import parse_ranks
from hpc_session.util.wording import count, name_ranks, some

Ranks = int | str | Sequence[int] | None
T = TypeVar("T")
MAX_CODE = 8 << 20
_UNDER_WAY = ("queued", "starting")
_NEVER_STARTED = "This cell never started; the earlier one goes on."
_IN_BACKGROUND = "A background cell is still running; `%hpc_ddp interrupt` would end it."
_WAITS_ITS_TURN = f"{_IN_BACKGROUND} This cell waits its turn."
_DEBUGGER = "`%debug` opens the frames that failed. They are kept until the next rank cell."
_INSISTENT = 5  # so many interrupts leave a cell to itself
_TO_START = 5.0

_TO_COMPLETE = 20.0  # Jedi's first look at torch takes seconds


@dataclass
class Order:
    """What the ranks are to run."""

    work: cell_link.Code | cell_link.AnyCall
    ranks: list[int] | None
    show: list[int] | None
    deed: messages.Deed | None
    buffers: Sequence[Any] = ()
    waits: bool = True  # for an earlier cell
    epoch: int | None = None  # of the only ranks that it is meant for
    first_at_keyboard: int | None = None
    following: messages.Following | None = None  # as when the user gave the order, which may have to wait


class Attachment:
    def __init__(self, record: records.Record, is_fresh: bool = False) -> None:
        self.record = record
        self.connection = Connection(record, messages.Attach(is_fresh, owner.this_notebook()))
        self._lookout = Lookout(record)
        self.submitted: Submitted | None = None  # the latest background cell; it ends after all earlier ones
        self._engines: messages.EngineList | None = None
        self.transfer_lock = threading.RLock()
        self._unnamed = 0

    def close(self) -> None:
        self.connection.close()

    def close_if_ended(self) -> None:
        if not records.is_live(self.record):
            if self.submitted:
                background.await_end(self.submitted)  # so that its last words come first
            self.close()

    def snapshot(self) -> Snapshot:
        return registry.snapshot(self.record, 60)

    def wait_until_started(self) -> Snapshot:
        """Shows progress. Raises if the session ends instead."""
        line, last = frontend.StatusLine(), None
        try:
            with Link(self.record) as watcher:
                while (status := watcher.ask(messages.GetSnapshot(), messages.Status)).snapshot.state in _UNDER_WAY:
                    snapshot = status.snapshot
                    job = f"Job {snapshot.job_id}. " if snapshot.job_id else ""
                    if snapshot.state == "queued" and job and status.queue_reason != last:
                        line.erase()
                        frontend.say(job + snapshot.verdict)  # kept, since it explains the wait
                        last = status.queue_reason
                    line.draw(snapshot.verdict if job or snapshot.state != "queued" else "Submitting", every=0)
                    time.sleep(0.25 if snapshot.state == "queued" else 0.04)
        except Ended as ended:
            raise HpcSessionError(f"The session could not start: {ended.reason}") from None
        finally:
            line.erase()
        if status.snapshot.state == "broken" and all(rank.activity == "dead" for rank in status.snapshot.ranks):
            raise HpcSessionError(
                f"The session has no ranks: {status.snapshot.reason}.\n"
                "Its allocation is kept. Try `%hpc_ddp restart` again, or give it back with `%hpc_ddp stop`."
            )
        return status.snapshot

    def tell_notes(self, notes: Sequence[str]) -> None:
        for note in notes:
            if note not in self.connection.told:
                self.connection.told.add(note)
                frontend.say(note, "stderr")

    def announce(self, snapshot: Snapshot) -> None:
        self.tell_notes(snapshot.notes)
        hosts, ranks = dict.fromkeys(rank.host for rank in snapshot.ranks), len(snapshot.ranks)
        gpus = count(ranks // self.record.request.ranks_per_gpu, "GPU")
        what = count(ranks, "CPU rank") if snapshot.unit == "CPU rank" else f"{count(ranks, 'rank')} on {gpus}"
        frontend.say(f"Session {snapshot.name} is ready: {what}, verified over {snapshot.backend}, on {some(hosts)}.")

    def engines(self) -> messages.EngineList:
        """Waits for a start that is under way."""
        self.connection.require_open()
        while not self._engines:
            try:
                self._engines = link.ask(self.record, messages.GetEngines(), messages.EngineList)
                self.tell_notes(self.snapshot().notes)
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

    def prepare(self, code: str, ranks: Ranks, show: Ranks, name: str = "", first_line: int = 1) -> Order:
        if len(code) > MAX_CODE:
            raise HpcSessionError("This cell is over 8 MB. Send data with push, or in a file.")
        targets, self._unnamed = self.select(ranks), self._unnamed + (not name)
        work = cell_link.Code(messages.printable(code), name or f"run {self._unnamed}", first_line)
        return Order(work, targets, self.select(show, "--show"), messages.Deed("code", work.source, work.name))

    def submit(self, order: Order) -> Submitted:
        self.engines()
        order.following = self._lookout.following()
        screen = frontend.EarlierCell() if frontend.kernel() else frontend.Screen()
        after = self.submitted if self.submitted and not self.submitted.done else None
        is_free = not after and self.snapshot().state in ("ready", "broken")
        if after:
            frontend.say(f"{_IN_BACKGROUND} This cell waits its turn, for as long as this kernel runs.", "stderr")
            order.epoch = self.engines().epoch
        self.submitted = Submitted(
            lambda on_run: self._execute(order, screen, on_run), screen, after, self.connection.kept_news
        )
        background.await_start(self.submitted, _TO_START if is_free else 0)
        return self.submitted

    def run(self, order: Order) -> Completion:
        if (earlier := self.submitted) and not earlier.done and order.waits:
            try:
                background.await_end(earlier, lambda: frontend.say(_WAITS_ITS_TURN, "stderr"))
            except KeyboardInterrupt:
                raise Interrupted(_NEVER_STARTED) from None
        self.connection.tell_kept_news()
        order.following = self._lookout.following()
        return self._execute(order, frontend.Screen(), None)

    def run_profiled(self, order: Order, trace: Path | None) -> None:
        """The profile also follows a cell that was stopped, or has failed."""
        assert isinstance(order.work, cell_link.Code)
        profiling.require_writable(trace)
        order.work.profile = "with trace" if trace else "on"
        try:
            self.run(order)
        except (CellError, Interrupted) as error:
            if str(error) != _NEVER_STARTED:
                try:
                    profiling.report(self.record, order.ranks, trace)
                except HpcSessionError as problem:  # the cell's own error matters more
                    frontend.say(str(problem), "stderr")
            raise
        profiling.report(self.record, order.ranks, trace)

    def register(self, order: Order) -> None:
        assert isinstance(order.work, cell_link.Code)
        self.engines()
        code = messages.BeforeEnd(order.work.source, order.work.first_line, order.ranks, order.show)
        frontend.say(end_settings.register(self.record, code))

    def wait(self) -> None:
        latest, screen = self.submitted, frontend.Screen()
        if latest and not latest.done and not frontend.kernel():  # its output is already coming to this terminal
            return latest.wait()
        while latest and background.is_queued(latest):
            with contextlib.suppress(CellError):  # the next cell announces it
                wait.wait(self.record, screen)
            background.await_start(latest, _TO_START)
        try:
            wait.wait(self.record, screen)
        except CellError:
            if latest:
                background.await_end(latest)
                background.withdraw_news(latest)
            raise

    def call(
        self,
        call: cell_link.Call[T],
        targets: list[int] | None = None,
        buffers: Sequence[Any] = (),
        deed: messages.Deed | None = None,
        waits: bool = True,
    ) -> dict[int, tuple[T, list[bytes]]]:
        """Returns each rank's value and buffers. `waits`: for an earlier cell."""
        completion = self.run(Order(cast(cell_link.AnyCall, call), targets, None, deed, buffers, waits))
        if lost := set(completion.outcome.finished) - completion.results.keys():
            raise HpcSessionError(f"The reply of {name_ranks(lost)} was lost on its way. Try again.")
        return completion.results

    def _execute(self, order: Order, screen: frontend.Screen, on_run: OnRun | None) -> Completion:
        """A background cell gets each attempt's handle through `on_run`."""
        has_told = False
        while True:
            if order.epoch is not None and not (self._engines and self._engines.epoch == order.epoch):
                raise Interrupted("The ranks were restarted while this cell waited its turn, so it did not run.")
            engines = self.engines()
            shown, labelled = cell_link.shown_ranks(order.ranks, order.show, len(engines.identities))
            budgets = {rank: cell_link.budget(rank, shown) for rank in order.ranks or range(len(engines.identities))}
            deed = order.deed and replace(order.deed, following=order.following)
            is_post_mortem = isinstance(order.work, cell_link.Debug)
            begin = messages.Begin(order.ranks, engines.epoch, deed, order.show, bool(on_run), is_post_mortem)
            submission = Submission(begin, order.work, order.buffers, budgets, shown if order.show else shown[:1])
            submission.following = order.following
            run = CellRun(submission, self.connection.interrupt)
            if on_run:
                on_run(run)
            elif keyboard.is_there():
                self._give_keyboard(run, Prompts(set(budgets), order.first_at_keyboard))
            output = CellOutput(shown, labelled, records.folder(self.record.name), screen)
            if isinstance(order.work, cell_link.Code):
                output.line = LiveLine(self.record, screen, "summary" if order.work.profile == "off" else "nothing")
            elif isinstance(order.work, cell_link.Script):
                output.line = LiveLine(self.record, screen, "findings")
            try:
                return self._follow(run, engines, output)
            except CellError as error:
                self._offer_debugger(error, submission)
                raise
            except Refusal as refusal:
                if refusal.kind == "final" or not order.waits:
                    raise
                if refusal.kind == "restarted":
                    self._engines = None
                    screen.say("The ranks were restarted, so their variables are gone.", "stderr")
                    continue
                reason = str(refusal)
            try:
                if not has_told:
                    screen.say(f"{reason} This cell waits.", "stderr")
                has_told = True
                time.sleep(0.2)
            except KeyboardInterrupt:
                raise Interrupted(_NEVER_STARTED) from None

    def _offer_debugger(self, error: CellError, submission: Submission) -> None:
        """Once, and only for an error inside a function, whose variables can't be seen otherwise."""
        has_frames = re.search(
            r'^  File ".*, in (?!<module>)', str(error), re.MULTILINE
        ) and "out of memory" not in str(error)
        if has_frames and submission.has_keyboard and _DEBUGGER not in self.connection.told:
            self.connection.told.add(_DEBUGGER)
            error._hint = _DEBUGGER

    def _give_keyboard(self, run: CellRun, prompts: Prompts) -> None:
        run.submission.has_keyboard = True
        run.keyboard = keyboard.Keyboard(
            prompts,
            send=self.connection.send_typed,
            stop=run.interrupt,
            is_over=lambda: run.has_outcome or not records.is_live(self.record),
            is_in_collective=lambda rank: any(
                r.rank == rank and r.activity == "waiting" for r in self.snapshot().ranks
            ),
        )

    def _follow(self, run: CellRun, engines: messages.EngineList, output: CellOutput) -> Completion:
        """The stop button is passed on to the ranks, instead of abandoning them."""

        def on_interrupt() -> None:
            run.interrupt()
            if run.interrupts >= _INSISTENT:
                raise Interrupted("No longer waiting for the ranks. `%hpc_ddp status` shows what they do.")

        with sigint.handled_by(on_interrupt):
            try:
                self.connection.submit(run, engines)
                return run.wait(output, self.connection.widgets, self.connection.require_open)
            except Refusal:
                if run.interrupts:
                    raise Interrupted(_NEVER_STARTED) from None
                raise
            finally:
                self.connection.release(run)

    def consult(self, kind: str, content: dict[str, Any], patience: float = 1.0) -> dict[str, Any] | None:
        """Rank 0's reply to a request such as completion, or None if it is busy."""
        with contextlib.suppress(HpcSessionError), Link(self.record) as asker:
            if self.connection.is_open and asker.snapshot(patience).state == "ready":
                engines = asker.ask(messages.GetEngines(), messages.EngineList, patience)
                return self.connection.consult(kind, content, engines, _TO_COMPLETE)
        return None

    def restart(self) -> Snapshot:
        self.connection.require_open()
        link.ask(self.record, messages.Restart(self._lookout.look().env), messages.Done)
        self._engines = None
        return self.wait_until_started()
