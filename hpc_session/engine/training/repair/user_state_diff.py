"""Names the user's own variables that differ after a failure, and the rank to take them from. Pure.

The optimizer's steps don't say which rank's counter is right: one rank may have left the loop between its step and
`done += 1`. A rank that has begun the next pass is known to have run the rest of the loop's body.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from hpc_session.engine.training.damage import Damage
from hpc_session.protocol.outcomes import Remark
from hpc_session.util.wording import join, name_ranks

_MOST_SHOWN = 8


def furthest(found: Damage, doubted: Collection[int], advised: int | None) -> list[int]:
    """The ranks that may be right. `advised` is the one that the user is told to take the model from."""
    reach = {
        rank: (rank not in doubted, steps, not is_half_updated, found.passes[rank], rank not in found.raised)
        for rank, (steps, is_half_updated) in enumerate(found.progress)
        if advised is None or (steps, is_half_updated) == found.progress[advised]
    }
    most = max(reach.values())
    ranks = [rank for rank in reach if reach[rank] == most]
    return ranks if advised is None else [advised, *ranks]


def describe(reports: Sequence[Mapping[str, float | str]], sources: Sequence[int]) -> list[Remark]:
    """A value that is text is a checksum, which is not shown."""
    shown, known, unknown = [], list[str](), list[str]()
    for name, own in reports[sources[0]].items():
        ranks = defaultdict(list)
        for rank, report in enumerate(reports):
            ranks[report.get(name, "not set")].append(rank)
        if len(ranks) > 1 and not (isinstance(own, str) and "not set" in ranks):  # a model may be one rank's own
            values = ", but ".join(f"{value} on {name_ranks(those)}" for value, those in list(ranks.items())[:3])
            shown.append(name if isinstance(own, str) else f"{name} ({values})")
            (known if all(reports[rank].get(name) == own for rank in sources) else unknown).append(name)
    if not shown:
        return []
    more = ", and more" if shown[_MOST_SHOWN:] else ""
    text = f"Your own variables were left as they are, and these differ: {'; '.join(shown[:_MOST_SHOWN])}{more}."
    command = f"%hpc_ddp sync {' '.join(known)} --from {sources[0]}" if known else ""
    if command:
        text += f" If they should be equal, run `{command}`."
    if unknown:
        text += (
            f" For {join(unknown[:_MOST_SHOWN])}, no rank is known to be right. If the ranks should agree, choose one, "
            f"and put it in `%hpc_ddp sync {' '.join(unknown)} --from RANK`."
        )
    return [Remark("variables_unknown" if unknown else "variables_differ", text, command, names=(*known, *unknown))]
