"""Starting and attaching, and which session is this process's own."""

import os
from dataclasses import dataclass
from typing import Any, Literal, overload

from hpc_session.client import frontend, link, owner, registry, sigint
from hpc_session.client.attachment import Attachment
from hpc_session.client.commands import saving
from hpc_session.client.launch import launch, plan_session
from hpc_session.client.link import Ended, Refusal
from hpc_session.client.session import Session
from hpc_session.errors import HpcSessionError, Interrupted
from hpc_session.protocol.request import Request
from hpc_session.schedulers.choice import describe
from hpc_session.settings import config
from hpc_session.storage import records, saves
from hpc_session.util.wording import some
from hpc_session.views import save_text


@dataclass
class OwnSession:
    """The latest session is kept after its end, so that the next cell can say why it ended."""

    attachment: Attachment | None = None
    session: Session | None = None
    auto: bool = False

    def adopt(self, attachment: Attachment) -> Session:
        if self.attachment:
            self.attachment.close()
        self.attachment, self.session = attachment, Session(attachment)
        return self.session

    def live(self) -> Attachment | None:
        return self.attachment if self.attachment and records.is_live(self.attachment.record) else None

    def require(self) -> tuple[Attachment, Session]:
        if not self.attachment or not self.session:
            if news := news_of_this_notebook():
                raise HpcSessionError(f"This kernel is attached to no session. {news}", "no_session")
            others = any(map(records.is_live, registry.unfinished()[0]))
            raise HpcSessionError(
                "This notebook has no session. Start one with `%hpc_ddp start --gpus N`"
                + (", or get a running one back with `%hpc_ddp attach`." if others else ", or `--cpu-ranks N`."),
                "no_session",
            )
        try:
            link.require_alive(self.attachment.record)
        except Ended as ended:
            fresh = "For fresh ranks, use" if link.saved(self.attachment.record) else "Start a new one with"
            raise HpcSessionError(f"{ended}\n{fresh} `%hpc_ddp start`.", "ended") from None
        return self.attachment, self.session


own = OwnSession()


def current() -> Session | None:
    """This notebook's session, or None."""
    return own.session if own.live() else None


@overload
def start(*, dry_run: Literal[True], **options: Any) -> None: ...
@overload
def start(**options: Any) -> Session: ...
def start(**options: Any) -> Session | None:
    """Allocates, starts one rank for each GPU, and verifies them. The keywords are `%hpc_ddp start`'s options."""
    settings = config.resolve(options, config.read_files())
    request = settings.request
    if settings.dry_run:
        name, plan = plan_session(request, dry_run=True)
        frontend.say(describe(plan, records.folder(name)))
        return None
    if running := own.live():
        if running.record.request != request:
            raise HpcSessionError(
                f"This notebook already has session {running.record.name}, with other options. "
                "Run `%hpc_ddp stop` first.",
                "session_exists",
            )
        if (snapshot := running.snapshot()).state == "broken":
            raise HpcSessionError(
                f"Session {snapshot.name} is running, but broken: {snapshot.reason}. Use `%hpc_ddp restart --keep`.",
                "broken",
            )
        frontend.say(f"Session {running.record.name} is already running with these options.")
        if not settings.no_wait:
            running.wait_until_started()
    elif not _reuse(request, settings.no_wait):
        _start_new(request, settings.no_wait)
    own.auto |= settings.auto
    return own.session


def of_this_notebook() -> list[records.Record]:
    """Its sessions on this host, oldest first, ended ones too."""
    found = [record for record in records.load_all()[0] if record.process.is_here]
    notebook = owner.this_notebook() if found else None
    return [record for record in found if owner.owns(notebook, record)]


def _left_by_this_notebook() -> list[records.Record]:
    return list(filter(records.is_live, of_this_notebook()))


def news_of_this_notebook() -> str:
    """What a new kernel should know of the session that its notebook had."""
    if not (found := of_this_notebook()):
        return _news_of_saves()
    record = next(filter(records.is_live, reversed(found)), found[-1])
    if not records.is_live(record):
        if record.end_kind == "stopped" or not (record.epilogue or link.saved(record)):
            return _news_of_saves()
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


def _news_of_saves() -> str:
    """Its sessions' records may be gone, or on another host."""
    notebook = owner.this_notebook() if saves.find_all()[0] else None
    if not notebook or not (save := saves.best(saves.of_notebook(notebook, ""))):
        return ""
    return save_text.news(str(save.folder), save.manifest, "%hpc_ddp restore")


def restore(folder: saving.PathLike | None = None, *, trust: bool = False) -> Session:
    """Brings a save's variables back, by default this notebook's latest. Without a session, it first starts one."""
    running = own.live()
    for record in [running.record] if running else _left_by_this_notebook():
        if (snapshot := registry.snapshot(record)).ending or snapshot.state == "ended":  # it may be saving
            registry.await_end(record)
    chosen = saving.choose(folder, trust)
    if not (running and records.is_live(records.reload(running.record) or running.record)):
        if left := _left_by_this_notebook():
            raise HpcSessionError(
                f"This notebook's session {left[-1].name} still runs, and its variables may be newer than the save. "
                "`%hpc_ddp attach` gets them back. After that, `%hpc_ddp restore` would replace them.",
                "session_exists",
            )
        _start_new(_request_of(chosen[0]), no_wait=False)
    attachment, session = own.require()
    saving.restore(attachment.record, chosen)
    return session


def _request_of(save: saves.StoredSave) -> Request:
    """With the configuration's limits of today."""
    manifest = save.manifest
    if save.folder.stat().st_uid != os.geteuid():  # their account, queue and Python are of no use here
        shape = {"gpus" if manifest.on_gpus else "cpu_ranks": manifest.world_size}
        return config.resolve(shape, config.read_files()).request
    kept = [record.request for record in records.load_all()[0] if record.identity == manifest.session]
    if manifest.lacks_options and not kept:
        raise HpcSessionError(
            "That save's session had --env, --setup or the like, which a save doesn't store. Start a session as "
            "before, and then restore.",
            "usage",
        )
    return config.within_limits(kept[0] if kept else manifest.request, config.read_files())


def _reuse(request: Request, no_wait: bool) -> bool:
    """After a kernel restart: the same allocation, with fresh ranks."""
    for record in _left_by_this_notebook():
        if (
            record.request != request
            or link.is_of_another_release(record)
            or (snapshot := registry.snapshot(record)).ending
        ):
            continue
        if (snapshot.cell or snapshot.paused_after is not None) and not snapshot.attached:
            raise HpcSessionError(
                f"A cell is still {'running' if snapshot.cell else 'paused'} in this notebook's session {record.name}. "
                "`%hpc_ddp attach` gets the session back. For fresh ranks, `%hpc_ddp interrupt` that cell first.",
                "busy",
            )
        try:
            attachment = Attachment(record, is_fresh=True)
        except (Refusal, Ended):
            continue
        if has_ranks := attachment.snapshot().state not in ("queued", "starting"):
            try:
                saving.before_replacing(record)
            except BaseException:
                attachment.close()  # or the next cells would run on the old ranks, as if they were fresh
                raise
        own.adopt(attachment)
        frontend.say(f"Reusing the allocation of session {record.name}, with fresh ranks.")
        if has_ranks:
            attachment.announce(attachment.restart())
        elif not no_wait:
            try:
                attachment.announce(attachment.wait_until_started())
            except KeyboardInterrupt:
                raise _cancel(record) from None
        return True
    return False


def _start_new(request: Request, no_wait: bool) -> None:
    name, plan = plan_session(request, dry_run=False)
    _name_unattached()
    frontend.say(plan.choice)
    for note in plan.notes:
        frontend.say(note, "stderr")
    record = None
    try:
        with sigint.postponed():  # until there is a record to stop
            record = launch(name, request, plan)
        attachment = Attachment(record)
        attachment.connection.told.update(plan.notes)
        own.adopt(attachment)
        if no_wait:
            frontend.say(f"Session {name} is on its way. The first cell on the ranks waits for it.")
        else:
            attachment.announce(attachment.wait_until_started())
    except Ended as ended:
        raise link.start_failure(record, ended) from None
    except KeyboardInterrupt:
        raise _cancel(record) from None


def _name_unattached() -> None:
    for record in registry.unfinished()[0]:
        if not (snapshot := registry.snapshot(record)).attached and not snapshot.ending:
            where = f", from {record.owner.path}," if record.owner and record.owner.path else ""
            is_here = records.is_live(record) and not link.is_of_another_release(record)
            frontend.say(
                f"Session {record.name}{where} still runs{', with no notebook attached' if is_here else ''} "
                f"({snapshot.verdict}). "
                + (f"`%hpc_ddp attach {record.name}` would get it back. " if is_here else "")
                + f"End it with `%hpc_ddp stop {record.name}`.",
                "stderr",
            )


def _cancel(record: records.Record | None) -> Interrupted:
    if not record:
        return Interrupted("The start was cancelled.")
    with sigint.handled_by(lambda: None):  # a second press would leave the job behind
        registry.stop(record, "start_cancelled")
    if left_over := (records.reload(record) or record).left_over:
        return Interrupted(f"The start was cancelled. {left_over}")
    return Interrupted("The start was cancelled, and its job with it.")


def attach(name: str | None = None) -> Session:
    """Gets a session back, with its variables: this notebook's, the only one that is no notebook's, or by name."""
    running = own.live()
    if running and own.session and name in (None, running.record.name):
        return own.session if running.connection.is_open else own.adopt(Attachment(running.record))
    if running:
        raise HpcSessionError(
            f"This notebook already has session {running.record.name}. Run `%hpc_ddp stop` first.", "session_exists"
        )
    left = [] if name else _left_by_this_notebook()
    if not name and not left and (news := news_of_this_notebook()) and not registry.unfinished()[0]:
        raise HpcSessionError(news, "no_session")
    record = left[-1] if left else registry.find(name)
    if not name and not left and frontend.kernel() and record.owner and record.owner.file:
        raise no_session("attach")
    attachment = Attachment(record)
    attachment.connection.told.update(attachment.snapshot().notes)  # the monitor shows them
    return own.adopt(attachment)


def no_session(command: str) -> HpcSessionError:
    """For a command that names none, in a notebook that has none."""
    if not (others := [record.name for record in registry.unfinished()[0]]):
        return HpcSessionError(registry.NONE_RUNNING, "no_session")
    return HpcSessionError(
        f"This notebook has no session. For another's ({some(others)}), name it: `%hpc_ddp {command} {others[-1]}`.",
        "no_session",
    )


def left_behind() -> list[str]:
    """The name of the session that this notebook had before its kernel restarted. Never another notebook's."""
    if left := _left_by_this_notebook():
        return [left[-1].name]
    for record in registry.unfinished()[0]:
        snapshot = registry.snapshot(record)
        is_anothers = records.is_live(record) and (snapshot.state == "running" or (record.owner and record.owner.file))
        if snapshot.attached or is_anothers:
            raise HpcSessionError(
                f"This notebook has no session. To stop another's, name it: {record.name}.", "no_session"
            )
    return []
