"""Says where the training loop stands after a failure, and what would be wrong if it simply went on. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from hpc_session.protocol.outcomes import Remark
from hpc_session.util.wording import join, name_ranks

LOADER, RANDOM = "the data loader", "the random generators"
_UNSEEN = "The session can't see what else that has left out."
_UNKNOWN = Remark(
    "position_unknown", "The session can't tell where the loop stands, so check your counters before you train on."
)


@dataclass
class Standing:
    """One rank's."""

    stepped: list[tuple[str, int]] | None  # in the broken iteration: each optimizer's name and step. None: not known
    steps: int  # in this cell
    has_left_loop: bool  # or the cell has failed inside it
    moved: list[str] = field(default_factory=list)  # what an iteration changes before its step
    counters: dict[str, tuple[int, int]] = field(default_factory=dict)  # each one's value before this step, and now
    early: list[dict[str, int]] = field(default_factory=list)  # those, at the cell's first backward passes
    unplaced: list[str] = field(default_factory=list)  # counters that the body moves in some function of the user's
    modes: dict[str, bool] = field(default_factory=dict)  # whether each trained model is in training mode


def describe(standings: Sequence[Standing], sources: Sequence[int]) -> list[Remark]:
    """`sources` are the ranks that the training goes on from."""
    return _position(standings, sources) + _modes(standings)


def _modes(standings: Sequence[Standing]) -> list[Remark]:
    remarks = []
    for name in standings[0].modes:
        ranks = [rank for rank, each in enumerate(standings) if each.modes.get(name) is False]
        if ranks and any(each.modes.get(name) for each in standings):
            text = f"On {name_ranks(ranks)}, {name} is in eval mode. Call `{name}.train()` before you train on."
            remarks.append(Remark("modes_differ", text, names=(name,)))
    return remarks


def _position(standings: Sequence[Standing], sources: Sequence[int]) -> list[Remark]:
    lead = standings[sources[0]]
    if lead.has_left_loop:  # others may have begun one more iteration
        sources = [rank for rank, each in enumerate(standings) if not each.has_left_loop and each.steps >= lead.steps]
        if not sources:
            return []
        lead = standings[sources[0]]
    if lead.stepped:
        return [_half_done(lead.stepped)]
    if lead.stepped is None:
        return [_UNKNOWN] if lead.steps else []
    remarks = _counters(standings, sources)
    if lead.unplaced:
        text = f"The session can't tell whether the broken iteration has moved {join(lead.unplaced)} on."
        remarks.append(Remark("position_unknown", text, names=tuple(lead.unplaced)))
    if cut := [rank for rank, each in enumerate(standings) if each.stepped]:
        remarks.append(Remark("body_cut", f"On {name_ranks(cut)}, the loop's body ended early after a step. {_UNSEEN}"))
    if moved := tuple(dict.fromkeys(name for each in standings for name in each.moved)):
        text = f"Not set back: {join(moved)}. So the training won't exactly equal one without this failure."
        remarks.append(Remark("moved_on", text, names=moved))
    return remarks


def _half_done(stepped: Sequence[tuple[str, int]]) -> Remark:
    steps: dict[str, list[str]] = {}
    for name, step in stepped:
        steps.setdefault(name, []).append(str(step))
    made = join(
        f"{name} has made " + (f"step {own[0]}" if len(own) == 1 else f"steps {own[0]} to {own[-1]}")
        for name, own in steps.items()
    )
    text = (
        f"In the broken iteration, {made}, and the rest of the loop's body did not run. To run that iteration again "
        f"would repeat {'those steps' if stepped[1:] else 'that step'}. Finish it by hand, or call zero_grad() and go "
        "on with the next."
    )
    return Remark("iteration_half_done", text, names=tuple(name for name, _ in stepped))


def _counters(standings: Sequence[Standing], sources: Sequence[int]) -> list[Remark]:
    """Only those that all ranks have agreed on, and that `sync` could not set right."""
    ahead = {}
    for name, (before, _) in standings[sources[0]].counters.items():
        theirs = [standings[rank].counters.get(name) for rank in sources]
        # The values that it has taken. Under Join, some ranks come to each one sooner.
        courses = [dict.fromkeys(values.get(name) for values in each.early) for each in standings if each.early]
        is_shared = all(len(set(values)) == 1 for values in zip(*courses, strict=False))
        if is_shared and all(each and each[0] == before for each in theirs) and set(theirs) != {(before, before)}:
            ahead[name] = before
    if not ahead:
        return []
    code = "; ".join(f"{name} = {value}" for name, value in ahead.items())
    text = f"Your counters have run ahead of the last step. To make the next one from its beginning, set `{code}`."
    return [Remark("counters_ahead", text, f"%%ddp\n{code}", names=tuple(ahead))]
