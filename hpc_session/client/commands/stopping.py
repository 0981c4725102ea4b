"""`stop`, as a user sees it."""

from hpc_session.client import frontend, registry
from hpc_session.client.commands import wait
from hpc_session.errors import Interrupted
from hpc_session.storage import records


def stop(record: records.Record, now: bool) -> None:
    """Shows how the ranks' work was ended. Raises if the before-end cell has failed, after the GPUs are given back."""
    was_live = records.is_live(record)
    try:
        registry.stop(record, now=now)
    except KeyboardInterrupt:
        raise Interrupted(f"Session {record.name} goes on ending. `stop --now` ends it without saving.") from None
    if was_live:
        if epilogue := (records.reload(record) or record).epilogue:
            frontend.say(epilogue)
        wait.show_before_end(record, frontend.Screen())
