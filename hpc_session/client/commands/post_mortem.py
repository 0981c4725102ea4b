"""`debug`: opens the frames that the latest cell has left on the ranks."""

import msgspec

from hpc_session.client import link
from hpc_session.client.attachment import Attachment, Order
from hpc_session.client.stdin import keyboard
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import cell_link, messages
from hpc_session.util.wording import name_ranks, ranks_do


def debug(session: Attachment, rank: int | str | None) -> None:
    chosen = session.select(rank, "--rank")
    if chosen and len(chosen) > 1:
        raise HpcSessionError(f"--rank {rank}: name one rank. In the debugger, `rank N` switches to another.")
    session.engines()
    if session.snapshot().state == "running":
        raise HpcSessionError(
            "A cell is still running. `%hpc_ddp interrupt` it first, or look at it with `%hpc_ddp peek`."
        )
    answers = link.ask(session.record, messages.Ask(messages.Remains()), messages.Answers).values
    ranks, first = _choose(msgspec.convert(answers, dict[int, messages.Kept]), chosen[0] if chosen else None)
    if not keyboard.is_there():
        raise HpcSessionError("The debugger cannot work here, since there is no keyboard. Use it in an open notebook.")
    session.run(Order(cell_link.Debug(), ranks, None, None, first_at_keyboard=first))


def _choose(kept: dict[int, messages.Kept], asked: int | None) -> tuple[list[int], int]:
    """The ranks that have frames, and the one to begin with."""
    latest = max((each.cell for each in kept.values()), default=0)

    def having(what: str) -> list[int]:
        return sorted(rank for rank, each in kept.items() if each.cell == latest and each.what == what)

    ranks, released = having("error") + having("interrupted"), having("out of memory")
    if asked in released or (released and asked is None and not having("error")):
        raise HpcSessionError(
            f"{ranks_do(released, 'has', 'have').capitalize()} run out of memory, so the frames there were released at "
            "once, to let you try again. To look inside, put `breakpoint()` before the line that failed."
        )
    if not ranks:
        raise HpcSessionError(
            "No rank has frames to debug. They are kept from a rank's own error, or a stop, until the next rank cell. "
            "Run the cell that failed again, or put `breakpoint()` into it."
        )
    if asked is not None and asked not in ranks:
        raise HpcSessionError(f"Rank {asked} had no error of its own. There are frames on {name_ranks(ranks)}.")
    return sorted(ranks), ranks[0] if asked is None else asked
