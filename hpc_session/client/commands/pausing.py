"""`pause` and `resume`."""

import time

from hpc_session.client import frontend, link
from hpc_session.client.link import Link
from hpc_session.errors import HpcSessionError, Interrupted
from hpc_session.protocol import client_link
from hpc_session.storage.records import Record

_POLL, _ANNOUNCE = 0.05, 3.0


def pause(record: Record) -> None:
    """Returns once all ranks wait."""
    announce_at = time.monotonic() + _ANNOUNCE
    try:
        link.ask(record, client_link.PauseLoop(), client_link.Done)
        with Link(record) as asker:
            while (snapshot := asker.snapshot()).pausing:
                if time.monotonic() > announce_at:
                    announce_at = float("inf")
                    frontend.say("Waiting for the loop to finish a training step.", "stderr")
                time.sleep(_POLL)
    except KeyboardInterrupt:
        link.ask(record, client_link.ResumeLoop(only_withdraws=True), client_link.Done)
        raise Interrupted("No longer waiting for a pause. `%hpc_ddp status` shows what the ranks do.") from None
    if snapshot.paused_after is None:
        raise HpcSessionError("The cell ended, or was resumed, before its loop could be paused.", "no_cell")
    frontend.say(f"The loop is paused after step {snapshot.paused_after}. `%hpc_ddp resume` goes on.")


def resume(record: Record) -> None:
    link.ask(record, client_link.ResumeLoop(), client_link.Done)
    frontend.say("The loop goes on in the background. `%hpc_ddp wait` follows it.")
