"""`debug`: opens the frames that the latest cell has left on the ranks."""

import msgspec

from hpc_session.client import link
from hpc_session.client.attachment import Attachment, CellRequest
from hpc_session.client.stdin import keyboard
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import cell_link, client_link, rank_link
from hpc_session.util.wording import name_ranks, ranks_do


def debug(session: Attachment, rank: int | str | None) -> None:
    chosen = session.select(rank, "--rank")
    if chosen and len(chosen) > 1:
        raise HpcSessionError(f"--rank {rank}: name one rank. In the debugger, `rank N` switches to another.", "usage")
    session.engines()
    if session.snapshot().state == "running":
        raise HpcSessionError(
            "A cell is still running. `%hpc_ddp interrupt` it first, or look at it with `%hpc_ddp peek`.", "busy"
        )
    answers = link.ask(session.record, client_link.Ask(rank_link.GetSavedTraceback()), client_link.Answers).values
    ranks, first = _choose(
        msgspec.convert(answers, dict[int, rank_link.TracebackStatus]), chosen[0] if chosen else None
    )
    if not keyboard.is_there():
        raise HpcSessionError(
            "The debugger cannot work here, since there is no keyboard. Use it in an open notebook.", "unsupported"
        )
    session.run(CellRequest(cell_link.Debug(), ranks, None, None, first_at_keyboard=first))


def _choose(kept: dict[int, rank_link.TracebackStatus], asked: int | None) -> tuple[list[int], int]:
    """The ranks that have frames, and the one to begin with."""
    latest = max((each.cell for each in kept.values()), default=0)

    def having(what: str) -> list[int]:
        return sorted(rank for rank, each in kept.items() if each.cell == latest and each.what == what)

    ranks, released = having("error") + having("interrupted"), having("out of memory")
    if asked in released or (released and asked is None and not having("error")):
        raise HpcSessionError(
            f"{ranks_do(released, 'has', 'have').capitalize()} run out of memory, so the frames there were released at "
            "once, to let you try again. To look inside, put `breakpoint()` before the line that failed.",
            "no_cell",
        )
    if not ranks:
        raise HpcSessionError(
            "No rank has frames to debug. They are kept from a rank's own error, or a stop, until the next rank cell. "
            "Run the cell that failed again, or put `breakpoint()` into it.",
            "no_cell",
        )
    if asked is not None and asked not in ranks:
        raise HpcSessionError(
            f"Rank {asked} had no error of its own. There are frames on {name_ranks(ranks)}.", "no_cell"
        )
    return sorted(ranks), ranks[0] if asked is None else asked
