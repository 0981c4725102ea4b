"""Decides which saved variables a rank gets back, and says what it doesn't. Pure.

A save that lacks something names an earlier one as its base. If it lacks a model or an optimizer that the base has, the
whole training goes back to the base, since weights of one step and counters of another would be wrong together.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

from hpc_session.protocol.outcomes import Remark
from hpc_session.protocol.save_format import (
    TRAINING_KINDS,
    Contents,
    Manifest,
    SavedVariable,
    VariableKind,
)
from hpc_session.util.wording import count, name_ranks, some
from hpc_session.views import save_text

_POSITIONS = {
    "in a cell": "It was saved in a loop. That goes on from your counters, and a loader begins its epoch anew.",
    "after a step": (
        "The loop was broken off after the optimizer's step {}, perhaps before the rest of that iteration. Check that "
        "your counters and schedulers have counted that step. A loader begins its epoch anew."
    ),
}
_CODE = ("settings", "import", "definition")


@dataclass
class Layer:
    manifest: Manifest
    contents: Contents

    def for_rank(self, rank: int, world_size: int) -> dict[str, SavedVariable]:
        """Another world takes only what is shared."""
        contents = self.contents
        indices = contents.ranks[rank] if world_size == self.manifest.world_size else contents.shared
        return {contents.variables[index].name: contents.variables[index] for index in indices}


@dataclass
class Selection:
    chosen: dict[str, tuple[int, SavedVariable]]  # each with the index of its layer
    remarks: list[Remark] = field(default_factory=list)
    step: int | None = None
    is_complete: bool = True  # no model or optimizer is missing


def select(layers: Sequence[Layer], rank: int, world_size: int) -> Selection:
    """The remarks are the same on all ranks."""
    latest, base = layers[0], layers[1] if len(layers) > 1 else None
    own, earlier = latest.for_rank(rank, world_size), base.for_rank(rank, world_size) if base else {}
    lacking = [each for each in latest.manifest.left_out if each.cause != "cannot_pickle"]
    in_base = {each.name for each in base.contents.variables} if base else set()
    goes_back = any(each.is_training_state and each.name in in_base for each in lacking)
    unknown = latest.contents.unknown if world_size == latest.manifest.world_size else {}
    wanted = {each.name for each in lacking if each.name not in own}.union(unknown.get(rank, ()))
    chosen = {name: (0, variable) for name, variable in own.items()}
    for name, variable in earlier.items():
        if name in wanted or (goes_back and (name not in own or variable.kind not in _CODE)):
            chosen[name] = 1, variable
    order = get_args(VariableKind)
    selection = Selection(dict(sorted(chosen.items(), key=lambda item: order.index(item[1][1].kind))))
    selection.step = (base if base and goes_back else latest).manifest.step
    absent = [each for each in latest.manifest.left_out if each.name not in chosen]
    if base and goes_back:
        names = some(each.name for each in lacking if each.is_training_state)
        text = (
            f"{names} could not be kept, so the training has gone back to the save {_of(base.manifest)}, with its "
            "counters and other variables."
        )
        selection.remarks.append(Remark("from_earlier_save", text, step=base.manifest.step))
    elif base and (names := some(each.name for each in lacking if each.name in earlier and each.name not in own)):
        selection.remarks.append(Remark("from_earlier_save", f"{names} came from the save {_of(base.manifest)}."))
    selection.remarks += [Remark("not_restored", text) for text in save_text.left_out(absent)]
    selection.is_complete = not any(each.is_training_state for each in absent)
    has_trainer = any(each.kind == "trainer" for _, each in chosen.values())  # which knows its place
    if (
        selection.step
        and not has_trainer
        and (where := _POSITIONS.get((base if base and goes_back else latest).manifest.position))
    ):
        selection.remarks.append(Remark("saved_in_a_cell", where.format(selection.step), step=selection.step))
    _of_lost_ranks(selection, latest, base, unknown, goes_back)
    if world_size != latest.manifest.world_size:
        _of_another_world(selection, base if base and goes_back else latest, world_size)
    return selection


def _of(manifest: Manifest) -> str:
    return f"of {save_text.moment(manifest.created, time.time())}" + (
        f", after step {manifest.step}" if manifest.step else ""
    )


def _of_lost_ranks(
    selection: Selection, latest: Layer, base: Layer | None, unknown: dict[int, list[str]], goes_back: bool
) -> None:
    ranks: dict[tuple[bool, tuple[str, ...]], list[int]] = defaultdict(list)
    kinds = {each.name: each.kind for each in latest.contents.variables}
    for rank, names in sorted(unknown.items()):
        earlier = base.for_rank(rank, latest.manifest.world_size) if base else {}
        for is_earlier in (True, False):
            if those := tuple(name for name in names if (name in earlier) == is_earlier):
                ranks[is_earlier, those].append(rank)
    for (is_earlier, those), lost in ranks.items():
        listed = some(those, 20)
        if base and is_earlier and not goes_back:
            text = f"On {name_ranks(lost)}, these were its own, and came from the save {_of(base.manifest)}: {listed}."
            selection.remarks.append(Remark("from_earlier_save", text, step=base.manifest.step))
        elif not is_earlier:
            selection.is_complete &= not any(kinds.get(name) in TRAINING_KINDS for name in those)
            text = (
                f"Missing on {name_ranks(lost)}, since they were not known to be the same on all ranks: {listed}. "
                "Run the lines that set them again."
            )
            selection.remarks.append(Remark("not_restored", text))


def _of_another_world(selection: Selection, layer: Layer, world_size: int) -> None:
    before = layer.manifest.world_size
    text = (
        f"It was saved on {count(before, 'rank')}, and now there {'are' if world_size > 1 else 'is'} {world_size}. "
        f"With the same batch size on each rank, the global batch is {world_size / before:.3g} times as large. To keep "
        f"it, multiply each rank's batch size by {before / world_size:.3g}. What you have computed from world_size "
        "still has its old value."
    )
    selection.remarks.append(Remark("other_world", text))
    if own := {each.name: each for each in layer.contents.variables if each.name not in selection.chosen}:
        selection.is_complete &= not any(each.kind in TRAINING_KINDS for each in own.values())
        text = (
            f"Left out, since they differed by rank: {some(own, 20)}. Run the lines that set them "
            "again. `hpc_session.load(FOLDER, rank=N)` has each rank's."
        )
        selection.remarks.append(Remark("not_restored", text))
