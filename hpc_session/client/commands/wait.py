"""Shows a cell from its transcript: for `wait`, `stop` and the panel. It needs no attachment, and no live session."""

import contextlib
import json
import time
from collections.abc import Callable

import msgspec

from hpc_session.client import frontend, link, registry
from hpc_session.client.attachment import TO_START, Attachment
from hpc_session.client.cells import background, cell_run
from hpc_session.client.cells.background import LEFT_RUNNING
from hpc_session.client.engines import Event
from hpc_session.client.link import Ended, Link
from hpc_session.client.output.cell_output import CellOutput
from hpc_session.client.output.live_line import LiveLine
from hpc_session.errors import CellError, HpcSessionError, Interrupted
from hpc_session.protocol import cell_link, client_link, outcomes
from hpc_session.storage import records, transcripts
from hpc_session.storage.records import Record

NOT_KNOWN = "The session ended without notice, so how its last cell ended is not known. `%hpc_ddp logs` has its text."
_POLL = 0.2


class Replay:
    """Feeds a transcript's pages to the code that shows a live cell, at the times at which they came."""

    def __init__(self, record: Record, first: outcomes.Transcript, screen: frontend.Screen) -> None:
        self.page, self._record = first, record
        self.output = CellOutput(first.shown, first.is_labelled, records.folder(record.name), screen)
        self.output.clock = lambda: self._now
        self._now, self._seen = 0.0, 0
        if first.is_shortened:
            screen.say("The beginning of this output was too large to keep. `%hpc_ddp logs` has its text.", "stderr")
        self.show(first)

    def show(self, page: outcomes.Transcript) -> None:
        self.page = page
        for entry in page.entries:
            if entry.number > self._seen:
                self._now, self._seen = entry.time, entry.number
                self.output.show(draws=False)
                self._take(entry)
        self._now = self._now if page.has_more else page.time
        self.output.show()

    def _take(self, entry: outcomes.Entry) -> None:
        if entry.rank is None:
            return self.output.notice(client_link.Notice(self.page.cell, outcomes.Remark("unknown", entry.content)))
        content = json.loads(entry.content)
        content.get("data", {}).pop(cell_link.WIDGET_VIEW, None)  # its model may have gone with a kernel
        own = msgspec.convert(content, cell_link.Output) if entry.kind == cell_link.OUTPUT else None
        self.output.take(Event(entry.rank, entry.kind, content, {}, [], None, own))

    def follow(self, goes_on: Callable[[outcomes.Transcript], bool]) -> None:
        """Reads on while the condition holds for the latest page, or until the session has ended."""
        try:
            with Link(self._record) as asker:
                while self.page.has_more or goes_on(self.page):
                    time.sleep(0 if self.page.has_more else _POLL)
                    page = asker.ask(client_link.GetTranscript(self.page.cell, self._seen), outcomes.Transcript)
                    if not page.cell:
                        raise HpcSessionError(
                            "Later cells have run since, and this cell's end is no longer kept.", "no_cell"
                        )
                    self.show(page)
        except Ended:
            if (page := transcripts.load(self._record, records.LAST_CELL)).cell == self.page.cell:
                self.show(page)


def last_cell(record: Record) -> outcomes.Transcript:
    try:
        return link.ask(record, client_link.GetTranscript(), outcomes.Transcript)
    except Ended:
        return transcripts.load(record, records.LAST_CELL)


def is_outdated(record: Record, transcript: outcomes.Transcript) -> bool:
    """Whether a later cell may have run, unrecorded."""
    return not (transcript.is_final or records.is_live(record) or transcripts.load(record, records.LAST_CELL).is_final)


def wait(record: Record, screen: frontend.Screen) -> None:
    """Follows the running cell, or shows the last one's end. Where the session ends, the before-end cell follows."""
    try:
        failure = _follow_last_cell(record, screen)
        if registry.snapshot(record).ending:
            registry.await_end(record)
    except KeyboardInterrupt:
        raise Interrupted(LEFT_RUNNING) from None
    if not records.is_live(record):
        screen.say(str(link.ended(record)))
        show_before_end(record, screen)
    if failure:
        raise failure


def wait_for_own(session: Attachment) -> None:
    """Also for this process's background cells that have not begun."""
    latest, screen = session.submitted, frontend.Screen()
    _refuse_if_paused(session.record)
    if latest and not latest.done and not frontend.kernel():  # its output is already coming to this terminal
        return latest.wait()
    while latest and background.is_queued(latest):
        with contextlib.suppress(CellError):  # the next cell announces it
            wait(session.record, screen)
        background.await_start(latest, TO_START)
    try:
        wait(session.record, screen)
    except CellError:
        if latest:
            background.await_end(latest)
            background.withdraw_news(latest)
        raise


def _refuse_if_paused(record: Record) -> None:
    if records.is_live(record) and (step := registry.snapshot(record).paused_after) is not None:
        raise cell_run.LoopPaused(f"The loop is paused after step {step}. `%hpc_ddp resume` goes on.")


def _follow_last_cell(record: Record, screen: frontend.Screen) -> BaseException | None:
    _refuse_if_paused(record)
    if not (first := last_cell(record)).cell:
        if is_outdated(record, first):
            return CellError(NOT_KNOWN)
        screen.say("No cell has run on the ranks.")
        return None
    screen.say(f"{'The last cell' if first.outcome else 'The running cell'}: {first.title}")
    replay = Replay(record, first, screen)
    replay.output.line = LiveLine(record, screen)
    if not first.outcome:
        replay.output.line.begin(is_already_long=True)

    def goes_on(page: outcomes.Transcript) -> bool:
        if page.is_paused:
            _refuse_if_paused(record)
        return not page.outcome

    try:
        replay.follow(goes_on)
    finally:
        replay.output.finish(replay.page.outcome)
    if not (outcome := replay.page.outcome) or (first.outcome and is_outdated(record, first)):
        return CellError(f"{outcome.words if outcome else ''}\n{NOT_KNOWN}".strip())
    try:
        cell_run.conclude(outcome, replay.output)
    except (CellError, Interrupted) as failure:
        return failure
    screen.say("The cell has finished.")
    return None


def show_before_end(record: Record, screen: frontend.Screen) -> None:
    """Of a session that has ended. Raises if it failed."""
    if not (transcript := transcripts.load(record, records.BEFORE_END)).cell:
        return
    if transcript.entries:
        screen.say("The before-end cell's output:")
    (replay := Replay(record, transcript, screen)).output.finish()
    require_saved(transcript)
    if transcript.outcome:
        cell_run.conclude(transcript.outcome, replay.output)


def require_saved(before_end: outcomes.Transcript) -> None:
    outcome = before_end.outcome or outcomes.Outcome(0, "error", [], "How it ended is not known.")
    if before_end.cell and outcome.status != "ok":
        text = outcome.words or "It was interrupted."
        raise CellError(
            f"The before-end cell failed, so your work may not be saved.\n{text}",
            outcome.culprits,
            outcome.kind or "unknown",
        )
