"""Ranks, lists, counts and endings, as messages name them."""

import re
from collections.abc import Iterable
from itertools import groupby

# Not those that are about no session, or that name one.
_COMMAND = re.compile(r"`(%%ddp|%hpc_ddp (?!(?:saves|list|doctor|attach)\b|stop \w)\w+)(?![^`]*--(?:on|name) )(?=[ `])")


def _runs(ranks: Iterable[int]) -> list[list[int]]:
    return [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda p: p[1] - p[0])]


def span(ranks: Iterable[int]) -> str:
    """`0,2-3`, the form that `parse_ranks` reads."""
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in _runs(ranks))


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0, 1, 3`, or `ranks 0-83`."""
    runs = _runs(ranks)
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return ("rank " if sum(map(len, runs)) == 1 else "ranks ") + some(parts, 12)


def ranks_do(ranks: Iterable[int], singular: str, plural: str) -> str:
    """The ranks' names followed by the verb that agrees with them."""
    listed = list(ranks)
    return f"{name_ranks(listed)} {singular if len(listed) == 1 else plural}"


def name_world(size: int | None) -> str:
    """Where something was made, by the size of that cell's world. None is the session's."""
    return {None: "for all ranks", 1: "for one rank alone"}.get(size, f"with `--world {size}`")


def some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def join(names: Iterable[str]) -> str:
    """`a`, `a and b`, or `a, b and c`."""
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def how_it_ended(status: int) -> str:
    """Of a process, by a status that is negative for a signal."""
    return f"was killed by signal {-status}" if status < 0 else f"failed (status {status})"


def short_host(host: str) -> str:
    return host.partition(".")[0]


def for_session(text: str, slot: str) -> str:
    """Advice for a notebook's second session. As it stands, it would act on the first."""
    if not slot:
        return text
    return _COMMAND.sub(lambda found: f"{found[0]} {'--name' if found[1].endswith(' start') else '--on'} {slot}", text)
