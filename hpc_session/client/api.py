"""Starting a session, attaching to one, and starting one for a save."""

import os
from typing import Any, Literal, overload

from msgspec.structs import replace

from hpc_session.client import frontend, link, own_sessions, registry, sigint
from hpc_session.client.attachment import Attachment
from hpc_session.client.commands import saving
from hpc_session.client.launch import launch, plan_session
from hpc_session.client.link import Ended, Refusal
from hpc_session.client.own_sessions import FIRST, left_running, own
from hpc_session.client.session import Session
from hpc_session.errors import HpcSessionError, Interrupted
from hpc_session.protocol.request import Request
from hpc_session.schedulers.choice import describe
from hpc_session.settings import config
from hpc_session.storage import records, saves
from hpc_session.util.wording import some


def current(name: str | None = None) -> Session | None:
    """This notebook's first session, or the one with this name. None if it isn't running."""
    return own.held[slot].session if own.live(slot := own.slot_of(name)) else None


@overload
def start(*, dry_run: Literal[True], **options: Any) -> None: ...
@overload
def start(**options: Any) -> Session: ...
def start(**options: Any) -> Session | None:
    """Allocates, starts one rank for each GPU, and verifies them. The keywords are `%hpc_ddp start`'s options."""
    settings = config.resolve(options, config.read_files())
    slot = own.slot_for_start(settings.request.name)
    request = replace(settings.request, is_extra=bool(slot))
    if settings.dry_run:
        name, plan = plan_session(request, dry_run=True, taken=_taken_gpus(slot))
        frontend.say(describe(plan, records.folder(name)))
        return None
    with frontend.about(slot):
        if running := own.live(slot):
            _keep_running(running, request, settings.no_wait)
        elif not _reuse(request, settings.no_wait):
            _start_new(request, settings.no_wait)
    own.auto = slot if settings.auto else own.auto
    return own.held[slot].session


def _keep_running(running: Attachment, request: Request, no_wait: bool) -> None:
    if running.record.request != request:
        beside = "" if running.slot else " For a second session beside it, add `--name` with a new name."
        raise HpcSessionError(
            f"This notebook already has session {running.record.name}, with other options. "
            f"Run `%hpc_ddp stop` first.{beside}",
            "session_exists",
        )
    if (snapshot := running.snapshot()).state == "broken":
        raise HpcSessionError(
            f"Session {snapshot.name} is running, but broken: {snapshot.reason}. Use `%hpc_ddp restart --keep`.",
            "broken",
        )
    frontend.say(f"Session {running.record.name} is already running with these options.")
    if not no_wait:
        running.wait_until_started()


def _taken_gpus(slot: str) -> dict[str, str]:
    """The GPUs of this notebook's other sessions, each with its session's name. A job of its own has other GPUs."""
    attached = [each for each in own.all_live() if each.slot != slot and not each.record.job_name]
    for each in attached:
        if each.snapshot().state in ("queued", "starting"):
            each.wait_until_started()
    left = [record for record in left_running() if record.request.slot != slot and not record.job_name]
    others = {record.name: record for record in [*left, *(each.record for each in attached)]}
    ranks = [(name, rank) for name, record in others.items() for rank in registry.snapshot(record).ranks]
    return {rank.gpu.uuid: name for name, rank in ranks if rank.gpu and rank.gpu.uuid}


def restore(folder: saving.PathLike | None = None, *, trust: bool = False, on: str | None = None) -> Session:
    """Brings a save's variables back, by default this notebook's latest. Without a session, it first starts one."""
    running = own.live(slot := own.slot_of(on))
    for record in [running.record] if running else left_running(slot):
        if (snapshot := registry.snapshot(record)).ending or snapshot.state == "ended":  # it may be saving
            registry.await_end(record)
    with frontend.about(slot):
        chosen = saving.choose(folder, trust, running.record.request.slot if running else slot)
        if not (running and records.is_live(records.reload(running.record) or running.record)):
            if left := left_running(slot):
                raise HpcSessionError(
                    f"This notebook's session {left[-1].name} still runs, and its variables may be newer than the "
                    "save. `%hpc_ddp attach` gets them back. After that, `%hpc_ddp restore` would replace them.",
                    "session_exists",
                )
            request = _request_of(chosen[0])
            name = request.name if request.slot == slot else slot or None
            _start_new(replace(request, name=name, is_extra=bool(slot)), no_wait=False)
        attachment, session = own.require(slot)
        attachment.send_sources()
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
    for record in left_running(request.slot):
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
            attachment = Attachment(record, request.slot, is_fresh=True)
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
    name, plan = plan_session(request, dry_run=False, taken=_taken_gpus(request.slot))
    _name_unattached()
    frontend.say(plan.choice)
    for note in plan.notes:
        frontend.say(note, "stderr")
    record = None
    try:
        with sigint.postponed():  # until there is a record to stop
            record = launch(name, request, plan)
        attachment = Attachment(record, request.slot)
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
    """Gets sessions back, with their variables: this notebook's, the only one that is no notebook's, or one by name.

    Returns that one, or the first.
    """
    if name:
        return _attach(running.record if (running := own.live(own.slot_of(name))) else registry.find(name))
    found = {record.request.slot: record for record in left_running()}
    found |= {each.slot: each.record for each in own.all_live()}
    if found:
        sessions = [_attach(record) for _, record in sorted(found.items())]
        return sessions[0]
    if (news := own_sessions.news_of_all()) and not registry.unfinished()[0]:
        raise HpcSessionError(news, "no_session")
    record = registry.find(None)
    if frontend.kernel() and record.owner and record.owner.file:
        raise no_session("attach")
    return _attach(record)


def _attach(record: records.Record) -> Session:
    if running := own.live(slot := own.slot_of(record.name)):
        return own.held[slot].session if running.connection.is_open else own.adopt(Attachment(record, slot))
    attachment = Attachment(record, record.name if own.live(FIRST) else record.request.slot)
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
    if left := left_running(FIRST) or left_running():
        return [left[-1].name]
    for record in registry.unfinished()[0]:
        snapshot = registry.snapshot(record)
        is_anothers = records.is_live(record) and (snapshot.state == "running" or (record.owner and record.owner.file))
        if snapshot.attached or is_anothers:
            raise HpcSessionError(
                f"This notebook has no session. To stop another's, name it: {record.name}.", "no_session"
            )
    return []
