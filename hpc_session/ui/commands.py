"""The commands that the magic and the shell share."""

import msgspec

from hpc_session import records
from hpc_session.client import registry
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import messages
from hpc_session.ui import text
from hpc_session.ui.parser import Call


def perform(call: Call, own: records.Record | None = None) -> str:
    """Returns what to print. `own` is the notebook's session, which is meant where no name is given."""
    if call.name == "list":
        return _list(call)
    if call.name == "doctor":
        from hpc_session.ui import doctor

        return doctor.report(call.options.get("job"), call.options.get("profile"))
    if call.name == "stop":
        return _stop(call, own)
    record = target(call, own)
    match call.name:
        case "status":
            snapshot = registry.snapshot(record)
            return _json(snapshot) if call.options.get("json") else text.render(snapshot, every_rank=True)
        case "logs":
            rank = call.options.get("rank")
            if rank is not None and not (rank.isdecimal() and len(rank) < 9):
                raise HpcSessionError(f"--rank {rank[:100]}: expected one rank's number, such as 0.")
            return registry.logs(record, None if rank is None else int(rank))
        case "stacks":
            return registry.stacks(record)
        case "interrupt":
            registry.tell(record, messages.InterruptCell())
            return f"Session {record.name} was told to interrupt its cell."
        case _:
            registry.tell(record, messages.Restart())
            return f"Session {record.name} is starting fresh ranks."


def target(call: Call, own: records.Record | None) -> records.Record:
    return own if own and not call.first else registry.find(call.first, or_latest=call.name == "logs")


def _json(value: object) -> str:
    return msgspec.json.format(messages.encode(value)).decode()


def _list(call: Call) -> str:
    registry.forget_finished_jobs()
    records, problems = registry.unfinished()
    snapshots = [registry.snapshot(record) for record in records]
    return _json(snapshots) if call.options.get("json") else "\n".join([text.listing(snapshots), *problems])


def _stop(call: Call, own: records.Record | None) -> str:
    if call.options.get("all") and call.first:
        raise HpcSessionError("Give a name or --all, not both.")
    chosen = registry.unfinished()[0]
    if not call.options.get("all") and (chosen or call.first):
        chosen = [target(call, own)]
    lines, problems = [], []
    for record in chosen:
        was_over = records.is_over(record)
        try:
            registry.stop(record)
            lines.append(f"Session {record.name} " + ("had already ended." if was_over else "is stopped."))
        except HpcSessionError as error:
            problems.append(str(error))
    if problems:
        raise HpcSessionError("\n".join(lines + problems))
    return "\n".join(lines) or "No session is running."
