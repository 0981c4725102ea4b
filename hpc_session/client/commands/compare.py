"""`compare` and `sync`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from hpc_session.client.attachment import Attachment, Ranks
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import cell_link, client_link
from hpc_session.util.wording import name_ranks, ranks_do, some

Summaries = Mapping[int, cell_link.VariableSummary | None]  # by rank; None where the variable is missing


@dataclass(frozen=True)
class Comparison:
    is_equal: bool | None  # None: what could be compared is equal, but that was not all of it
    text: str


def compare(attachment: Attachment, names: Sequence[str]) -> dict[str, Comparison]:
    return {name: judge(name, summaries) for name, summaries in _summarize(attachment, names).items()}


def sync(attachment: Attachment, names: Sequence[str], source: Ranks) -> str:
    """Returns what was done."""
    if len(sources := attachment.select(source, "--from") or []) != 1:
        raise HpcSessionError("--from takes one rank, such as 0.", "usage")
    if own := [name for name in ("rank", "local_rank", "device") if name in names]:
        raise HpcSessionError(f"Each rank has its own {own[0]}, so it can't be copied.", "usage")
    for name, summaries in _summarize(attachment, names).items():
        if (original := summaries[sources[0]]) is None:
            raise HpcSessionError(
                f"Rank {sources[0]} has no variable {name}. Choose another with --from.", "no_variable"
            )
        if any(summary and summary.is_sharded for summary in summaries.values()):
            raise HpcSessionError(
                f"{name} is sharded, so no rank has a copy for the others. Load a checkpoint.", "cannot_copy"
            )
        if unlike := [rank for rank, each in summaries.items() if (each.kind if each else "") != original.kind]:
            raise HpcSessionError(
                f"{name} is missing, or of another kind, on {name_ranks(unlike)}. A model, an optimizer or the like "
                "is copied in place, so make it on every rank first.",
                "cannot_copy",
            )
        if original.hidden:
            raise HpcSessionError(
                f"{name} keeps state of its own kind, in {some(original.hidden, 3)}, which sync can't copy. Save its "
                "state_dict on one rank, and load it on all.",
                "cannot_copy",
            )
        if inner := [each.holds for rank, each in summaries.items() if each and each.holds and rank != sources[0]]:
            raise HpcSessionError(
                f"{name} holds a model, an optimizer or the like, at {inner[0]}. A copy would cut that off from "
                "whatever uses it, so sync it by a name of its own.",
                "cannot_copy",
            )
    action = client_link.UserAction("sync", f"{' '.join(names)} --from {sources[0]}")
    attachment.call(cell_link.Sync(list(names), sources[0]), action=action)
    return f"Copied {some(names)} from rank {sources[0]} to the others."


def _summarize(attachment: Attachment, names: Sequence[str]) -> dict[str, Summaries]:
    for name in names:
        if not (isinstance(name, str) and all(part.isidentifier() for part in name.split("."))):
            raise HpcSessionError(
                f"{name!r:.100} is not the name of a variable, or of an attribute, as in a.b.", "usage"
            )
    replies = {
        rank: msgspec.convert(value, dict[str, cell_link.VariableSummary])
        for rank, (value, _) in sorted(attachment.call(cell_link.Summarize(list(names))).items())
    }
    found = dict.fromkeys(name for reply in replies.values() for name in reply)
    if missing := [name for name in names if name not in found]:
        raise HpcSessionError(f"No rank has a variable {some(missing)}.", "no_variable")
    return {name: {rank: reply.get(name) for rank, reply in replies.items()} for name in names or found}


def judge(name: str, summaries: Summaries) -> Comparison:
    """Pure."""
    if absent := [rank for rank, summary in summaries.items() if summary is None]:
        return Comparison(False, f"{name} differs: {ranks_do(absent, 'has', 'have')} no such variable.")
    present = {rank: summary for rank, summary in summaries.items() if summary is not None}
    camps = defaultdict(list)
    for rank, summary in present.items():
        camps[frozenset(summary.parts.items())].append(rank)
    if len(camps) > 1:
        return Comparison(False, _difference(name, list(camps.values()), present))
    first = next(iter(present.values()))
    if any(summary.is_sharded for summary in present.values()):
        rest = " The rest of it is equal on all ranks." if first.parts else ""
        return Comparison(None, f"{name} is sharded, and shards can't be compared.{rest}")
    if unchecked := sorted({path for summary in present.values() for path in summary.unchecked + summary.hidden}):
        rest = " The rest of it is equal on all ranks." if first.parts else ""
        return Comparison(
            None, f"{some([f'{name}.{path}'.rstrip('.') for path in unchecked], 3)} can't be compared.{rest}"
        )
    return Comparison(True, f"{name} is {first.text or 'equal'} on all ranks.")


def _difference(name: str, camps: list[list[int]], summaries: Mapping[int, cell_link.VariableSummary]) -> str:
    samples = [summaries[ranks[0]] for ranks in camps]
    if all(sample.text for sample in samples):
        values = [f"{sample.text} on {name_ranks(ranks)}" for sample, ranks in zip(samples, camps, strict=True)]
        return f"{name} differs: {some(values, 4)}."
    every_path = dict.fromkeys(path for sample in samples for path in sample.parts)
    paths = [path for path in every_path if len({sample.parts.get(path) for sample in samples}) > 1]
    shown = [path.removeprefix("parameters.").removeprefix("buffers.").removeprefix("settings.") for path in paths]
    shown = list(filter(None, shown))
    where = f", in {some(shown, 3)}" if shown else ""
    if len(camps) == len(summaries):
        who = "on every rank"
    else:
        who = f"between {' and '.join(map(name_ranks, camps[:4]))}{' and others' if camps[4:] else ''}"
    if all(path.startswith("buffers.") for path in paths):
        return f"{name} has equal parameters. Its buffers differ {who}{where}, as running statistics usually do."
    if all(path.startswith(("buffers.", "settings.")) for path in paths):
        return f"{name} has equal parameters, but differs {who}{where}. `sync` copies buffers, and no other attribute."
    return f"{name} differs {who}{where}."
