"""Shows a cell from its transcript: for `wait`, `stop` and the panel. It needs no attachment, and no live session."""

import json
import time
from collections.abc import Callable

import msgspec

from hpc_session.client import frontend, link, registry
from hpc_session.client.cells import cell_run
from hpc_session.client.cells.background import LEFT_RUNNING
from hpc_session.client.engines import Event
from hpc_session.client.link import Ended, Link
from hpc_session.client.output.cell_output import CellOutput
from hpc_session.client.output.live_line import LiveLine
from hpc_session.errors import CellError, HpcSessionError, Interrupted
from hpc_session.protocol import cell_link, messages
from hpc_session.storage import records
from hpc_session.storage.records import Record

NOT_KNOWN = "The session ended without notice, so how its last cell ended is not known. `%hpc_ddp logs` has its text."
_POLL = 0.2


def stored(record: Record, name: str) -> messages.Transcript:
    path = records.folder((records.reload(record) or record).name) / name
    try:
        return msgspec.json.decode(path.read_bytes(), type=messages.Transcript)
    except FileNotFoundError:
        return messages.Transcript()
    except (OSError, msgspec.DecodeError) as error:
        raise HpcSessionError(f"Cannot read {path} ({error}). `%hpc_ddp logs` has the ranks' text.") from None


class Replay:
    """Feeds a transcript's pages to the code that shows a live cell, at the times at which they came."""

    def __init__(self, record: Record, first: messages.Transcript, screen: frontend.Screen) -> None:
        self.page, self._record = first, record
        self.output = CellOutput(first.shown, first.is_labelled, records.folder(record.name), screen)
        self.output.clock = lambda: self._now
        self._now, self._seen = 0.0, 0
        if first.is_shortened:
            screen.say("The beginning of this output was too large to keep. `%hpc_ddp logs` has its text.", "stderr")
        self.show(first)

    def show(self, page: messages.Transcript) -> None:
        self.page = page
        for entry in page.entries:
            if entry.number > self._seen:
                self._now, self._seen = entry.time, entry.number
                self.output.show(draws=False)
                self._take(entry)
        self._now = self._now if page.has_more else page.time
        self.output.show()

    def _take(self, entry: messages.Entry) -> None:
        if entry.rank is None:
            return self.output.notice(messages.Notice(self.page.cell, entry.content))
        content = json.loads(entry.content)
        content.get("data", {}).pop(cell_link.WIDGET_VIEW, None)  # its model may have gone with a kernel
        own = msgspec.convert(content, cell_link.FromRank) if entry.kind == cell_link.EVENT else None
        self.output.take(Event(entry.rank, entry.kind, content, {}, [], None, own))

    def follow(self, goes_on: Callable[[messages.Transcript], bool]) -> None:
        """Reads on while the condition holds for the latest page, or until the session has ended."""
        try:
            with Link(self._record) as asker:
                while self.page.has_more or goes_on(self.page):
                    time.sleep(0 if self.page.has_more else _POLL)
                    page = asker.ask(messages.GetTranscript(self.page.cell, self._seen), messages.Transcript)
                    if not page.cell:
                        raise HpcSessionError("Later cells have run since, and this cell's end is no longer kept.")
                    self.show(page)
        except Ended:
            if (page := stored(self._record, records.LAST_CELL)).cell == self.page.cell:
                self.show(page)


def last_cell(record: Record) -> messages.Transcript:
    try:
        return link.ask(record, messages.GetTranscript(), messages.Transcript)
    except Ended:
        return stored(record, records.LAST_CELL)


def is_outdated(record: Record, transcript: messages.Transcript) -> bool:
    """Whether a later cell may have run, unrecorded."""
    return not (transcript.is_final or records.is_live(record) or stored(record, records.LAST_CELL).is_final)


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


def _follow_last_cell(record: Record, screen: frontend.Screen) -> BaseException | None:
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
    try:
        replay.follow(lambda page: not page.outcome)
    finally:
        replay.output.finish(replay.page.outcome)
    if not (outcome := replay.page.outcome) or (first.outcome and is_outdated(record, first)):
        return CellError(f"{cell_run.words_of(outcome) if outcome else ''}\n{NOT_KNOWN}".strip())
    try:
        cell_run.conclude(outcome, replay.output)
    except (CellError, Interrupted) as failure:
        return failure
    screen.say("The cell has finished.")
    return None


def show_before_end(record: Record, screen: frontend.Screen) -> None:
    """Of a session that has ended. Raises if it failed."""
    if not (transcript := stored(record, records.BEFORE_END)).cell:
        return
    if transcript.entries:
        screen.say("The before-end cell's output:")
    (replay := Replay(record, transcript, screen)).output.finish()
    require_saved(transcript)
    if transcript.outcome:
        cell_run.conclude(transcript.outcome, replay.output)


def require_saved(before_end: messages.Transcript) -> None:
    outcome = before_end.outcome or messages.Outcome(0, "error", [], "How it ended is not known.")
    if before_end.cell and outcome.status != "ok":
        text = cell_run.words_of(outcome) or "It was interrupted."
        raise CellError(f"The before-end cell failed, so your work may not be saved.\n{text}", outcome.culprits)
