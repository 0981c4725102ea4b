"""Starting and attaching, and which session is this process's own."""

from dataclasses import dataclass
from typing import Any, Literal, overload

from hpc_session import records
from hpc_session.client import interrupts, link, registry
from hpc_session.client.attachment import Attachment
from hpc_session.client.launch import launch, plan_session
from hpc_session.client.link import Ended, OtherVersion, Refusal
from hpc_session.client.output import frontend
from hpc_session.client.session import Session
from hpc_session.errors import HpcSessionError, Interrupted
from hpc_session.schedulers.plan import describe
from hpc_session.settings import config
from hpc_session.settings.request import Request


@dataclass
class Own:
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
            others = any(map(records.is_live, registry.unfinished()[0]))
            raise HpcSessionError(
                "This notebook has no session. Start one with `%hpc_ddp start --gpus N`"
                + (", or get a running one back with `%hpc_ddp attach`." if others else ", or `--cpu-ranks N`.")
            )
        try:
            link.require_alive(self.attachment.record)
        except Ended as ended:
            raise HpcSessionError(f"{ended}\nStart a new one with `%hpc_ddp start`.") from None
        return self.attachment, self.session


own = Own()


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
                "Run `%hpc_ddp stop` first."
            )
        if (snapshot := running.snapshot()).state == "broken":
            raise HpcSessionError(
                f"Session {snapshot.name} is running, but broken: {snapshot.reason}. Use `%hpc_ddp restart`."
            )
        frontend.say(f"Session {running.record.name} is already running with these options.")
        if not settings.no_wait:
            running.wait_until_started()
    elif not _reuse(request, settings.no_wait):
        _start_new(request, settings.no_wait)
    own.auto |= settings.auto
    return own.session


def _left_by_this_notebook() -> list[records.Record]:
    notebook = frontend.notebook_identity()
    return [r for r in registry.unfinished()[0] if notebook and r.notebook == notebook and records.is_live(r)]


def _reuse(request: Request, no_wait: bool) -> bool:
    """After a kernel restart: the same allocation, with fresh ranks."""
    for record in _left_by_this_notebook():
        if record.request != request:
            if not registry.snapshot(record).attached:
                frontend.say(f"Session {record.name} still runs. End it with `%hpc_ddp stop {record.name}`.", "stderr")
            continue
        try:
            attachment = Attachment(record, is_fresh=True)
        except (Refusal, Ended):
            continue
        except OtherVersion as error:
            frontend.say(str(error), "stderr")
            continue
        own.adopt(attachment)
        frontend.say(f"Reusing the allocation of session {record.name}, with fresh ranks.")
        if attachment.snapshot().state not in ("queued", "starting"):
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
    frontend.say(plan.choice)
    for note in plan.notes:
        frontend.say(note, "stderr")
    record = None
    try:
        with interrupts.postponed():  # until there is a record to stop
            record = launch(name, request, plan)
        attachment = Attachment(record)
        attachment.connection.told.update(plan.notes)
        own.adopt(attachment)
        if no_wait:
            frontend.say(f"Session {name} is on its way. The first cell on the ranks waits for it.")
        else:
            attachment.announce(attachment.wait_until_started())
    except Ended as ended:
        raise HpcSessionError(f"The session could not start: {ended.reason}") from None
    except KeyboardInterrupt:
        raise _cancel(record) from None


def _cancel(record: records.Record | None) -> Interrupted:
    if not record:
        return Interrupted("The start was cancelled.")
    with interrupts.handled_by(lambda: None):  # a second press would leave the job behind
        registry.stop(record, "the start was interrupted")
    doubts = ((records.reload(record) or record).ended or "").splitlines()[1:]
    return Interrupted(
        " ".join(["The start was cancelled.", *doubts]) if doubts else "The start was cancelled, and its job with it."
    )


def attach(name: str | None = None) -> Session:
    """Gets a running session back, with its variables: this notebook's, the only one, or the one named."""
    running = own.live()
    if running and own.session and name in (None, running.record.name):
        return own.session if running.connection.is_open else own.adopt(Attachment(running.record))
    if running:
        raise HpcSessionError(f"This notebook already has session {running.record.name}. Run `%hpc_ddp stop` first.")
    left = [] if name else _left_by_this_notebook()
    attachment = Attachment(left[-1] if left else registry.find(name))
    attachment.connection.told.update(attachment.snapshot().notes)  # the monitor shows them
    return own.adopt(attachment)


def left_behind() -> list[str]:
    """The name of the session that this notebook had before its kernel restarted. Never another notebook's."""
    if left := _left_by_this_notebook():
        return [left[-1].name]
    for record in registry.unfinished()[0]:
        if registry.snapshot(record).attached:
            raise HpcSessionError(f"This notebook has no session. To stop another's, name it: {record.name}.")
    return []
