"""The sessions that this process is attached to: the first, and the further ones, which go by their names."""

from typing import NamedTuple

from hpc_session.client import link, owner, registry
from hpc_session.client.attachment import Attachment
from hpc_session.client.link import Ended
from hpc_session.client.session import Session
from hpc_session.errors import HpcSessionError, nearest
from hpc_session.storage import records, saves
from hpc_session.util.wording import for_session, join
from hpc_session.views import save_text

FIRST = ""  # a slot. The others are their sessions' names


class Held(NamedTuple):
    attachment: Attachment
    session: Session


class OwnSessions:
    """Each slot's latest session is kept after its end, so that the next cell can say why it ended."""

    def __init__(self) -> None:
        self.held: dict[str, Held] = {}
        self.auto: str | None = None  # the slot that plain cells go to
        self.latest = FIRST  # that of the latest rank cell
        self.sole: str | None = None  # a further session that this kernel has started as if it were the only one

    def adopt(self, attachment: Attachment) -> Session:
        if before := self.get(attachment.slot):
            before.close()
        self.held[attachment.slot] = held = Held(attachment, Session(attachment))
        return held.session

    def get(self, slot: str) -> Attachment | None:
        return self.held[slot].attachment if slot in self.held else None

    def live(self, slot: str) -> Attachment | None:
        attachment = self.get(slot)
        return attachment if attachment and records.is_live(attachment.record) else None

    def all_live(self) -> list[Attachment]:
        return list(filter(None, map(self.live, self.held)))

    def slot_of(self, name: str | None) -> str:
        """Without a name it is the first. Another session takes that place only where no first can be meant."""
        first = self.get(FIRST)
        if name is not None:
            return FIRST if first and first.record.name == name else name
        if first or len(self.held) != 1:
            return FIRST
        (slot,) = self.held
        return slot if slot == self.sole or not (of_this_notebook(FIRST) or _news_of_saves(FIRST)) else FIRST

    def slot_for_start(self, name: str | None) -> str:
        """A name that has once been a further session's stays so, since its saves go by that."""
        firsts = [first.record] if (first := self.live(FIRST)) else left_running(FIRST) if name else []
        if not name or any(record.name == name for record in firsts):
            return FIRST
        is_known = name in self.held or bool(of_this_notebook(name))
        if not self.held and not (is_known and firsts):
            self.sole = name
        return name if firsts or is_known else FIRST

    def require(self, slot: str) -> Held:
        if slot not in self.held:
            raise HpcSessionError(self._why_none(slot), "no_session")
        record = self.held[slot].attachment.record
        try:
            link.require_alive(record)
        except Ended as ended:
            fresh = "For fresh ranks, use" if link.saved(record) else "Start a new one with"
            raise HpcSessionError(for_session(f"{ended}\n{fresh} `%hpc_ddp start`.", slot), "ended") from None
        return self.held[slot]

    def _why_none(self, slot: str) -> str:
        if text := news(slot):
            return f"This kernel is attached to no session{f' named {slot}' * bool(slot)}. {text}"
        if slot:
            names = [each.record.name for each in self.all_live()]
            hint = nearest(slot, names) or (f" It has {join(names)}." if names else "")
            return f"This notebook has no session named {slot:.100}.{hint} `%hpc_ddp start --name NAME` starts one."
        if extra := [each.slot for each in self.all_live()]:
            return f"This notebook's first session isn't running. Choose another, as with `--on {extra[0]}`."
        others = any(map(records.is_live, registry.unfinished()[0]))
        return "This notebook has no session. Start one with `%hpc_ddp start --gpus N`" + (
            ", or get a running one back with `%hpc_ddp attach`." if others else ", or `--cpu-ranks N`."
        )


own = OwnSessions()


def of_this_notebook(slot: str | None = None) -> list[records.Record]:
    """Its sessions on this host, oldest first, ended ones too; those of one slot, or all."""
    found = [record for record in records.load_all()[0] if record.process.is_here]
    notebook = owner.this_notebook() if found else None
    return [record for record in found if owner.owns(notebook, record) and slot in (None, record.request.slot)]


def left_running(slot: str | None = None) -> list[records.Record]:
    return list(filter(records.is_live, of_this_notebook(slot)))


def news_of_all() -> str:
    """What a new kernel should know of the sessions that its notebook had."""
    slots = {FIRST, *(record.request.slot for record in of_this_notebook())}
    return "\n".join(filter(None, map(news, sorted(slots))))


def news(slot: str) -> str:
    return for_session(_news(slot), slot)


def _news(slot: str) -> str:
    if not (found := of_this_notebook(slot)):
        return _news_of_saves(slot)
    record = next(filter(records.is_live, reversed(found)), found[-1])
    if not records.is_live(record):
        if record.end_kind == "stopped" or not (record.epilogue or link.saved(record)):
            return _news_of_saves(slot)
        return f"{link.ended(record)}\n`%hpc_ddp wait` shows the output."
    if link.is_of_another_release(record):
        return f"This notebook's session {record.name} runs another version of hpc_session. `%hpc_ddp stop` ends it."
    snapshot = registry.snapshot(record)
    if snapshot.state in ("queued", "starting") or snapshot.ending:
        return (
            f"This notebook's session {record.name} is still there. {snapshot.verdict}. `%hpc_ddp attach` gets it back."
        )
    cell = {"error": " Its last cell failed."}.get(snapshot.last_cell or "", "")
    cell = cell if snapshot.paused_after is None else f" A loop is paused after step {snapshot.paused_after}."
    return (
        f"This notebook's session {record.name} still runs, and its variables are still there."
        f"{' A cell is running.' if snapshot.state == 'running' else cell} `%hpc_ddp attach` gets them back, and "
        "`%hpc_ddp wait` shows the last cell. `%hpc_ddp start` would replace the ranks."
    )


def _news_of_saves(slot: str) -> str:
    """Its sessions' records may be gone, or on another host."""
    notebook = owner.this_notebook() if saves.find_all()[0] else None
    if not notebook or not (save := saves.best(saves.of_notebook(notebook, "", slot))):
        return ""
    return save_text.news(str(save.folder), save.manifest, "%hpc_ddp restore")
