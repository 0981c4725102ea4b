"""Decides, from where each rank stands after a failure, which half-done work must be dropped. Pure.

No damage, no action: ranks that all failed at the same point, between two calls of torch's, are as a plain kernel would
have left them. They may hold a forward pass that waits for its backward pass, or gradients that accumulate.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

Key = str


@dataclass
class Model:
    """A DDP model on one rank."""

    is_active: bool  # in this cell
    is_reducing: bool
    is_learning_graph: bool
    layout: tuple[bool, str]  # whether its buckets have been regrouped, and their shapes if known
    will_send_buffers: bool
    hook_iterations: str = ""
    steps_in_reducer: bool = False


@dataclass
class Position:
    """One rank's."""

    counts: tuple[int, int, int] = (0, 0, 0)  # steps, backward passes and forward passes, in this cell
    ending: str | None = ""  # None: by an interrupt, which strikes each rank somewhere else
    has_raised: bool = False  # or did not run the cell
    is_midway: bool = False  # in a forward pass, a backward pass or a step
    is_half_updated: bool = False  # in a step
    is_accumulating: bool = False  # a backward pass has followed the latest step
    has_aborted_work: bool = False
    is_torn: bool = False  # optimizers step during a backward pass that was broken off
    has_several_batches: bool = False  # in a step
    replays: int = 0  # of graphs that train
    is_watched: bool = True  # False: the training hooks are off, so the counts are not known
    is_guarded: bool = True
    optimizers: list[Key] = field(default_factory=list)  # those that began a step
    scalers: dict[Key, Key] = field(default_factory=dict)  # by optimizer
    written: list[Key] = field(default_factory=list)  # the models and optimizers whose gradients changed
    changed: set[str] = field(default_factory=set)  # the user's own variables
    floats: dict[str, float] = field(default_factory=dict)  # as they were in the second step
    models: dict[Key, Model] = field(default_factory=dict)


@dataclass
class Damage:
    is_broken_off: bool  # an iteration can't be finished
    is_uneven: bool  # the ranks may have got unequally far
    is_accumulating: bool
    is_torn: bool
    has_several_batches: bool
    has_replays: bool
    is_watched: bool
    is_guarded: bool
    aborted: set[int]  # the ranks whose GPU work was
    optimizers: list[Key]
    scalers: dict[Key, Key]
    variables: set[str]  # the user's own, to compare
    progress: list[tuple[int, bool]]  # each rank's steps in this cell, and whether the next is half done
    passes: list[int]  # each rank's, forward and backward
    raised: set[int]
    uneven_hooks: set[Key]
    gradients_to_clear: set[Key]
    models_to_reset: set[Key]
    reducers_to_rebuild: set[Key]
    models_to_send_buffers: set[Key]


def assess(positions: Sequence[Position], was_aborted: bool) -> Damage:
    counts, endings = {each.counts for each in positions}, {each.ending for each in positions}
    is_watched = all(each.is_watched for each in positions)
    if not is_watched and (was_aborted or any(each.is_midway for each in positions)):  # any rank may be in a pass
        positions = [_in_a_pass(each) for each in positions]
        counts = {each.counts for each in positions}
    is_active = counts != {(0, 0, 0)} or any(each.replays for each in positions)
    is_broken_off = any(each.is_midway for each in positions) or len(counts) > 1 or (was_aborted and is_active)
    is_uneven = is_broken_off or (is_active and (len(endings) > 1 or None in endings))
    is_accumulating = any(each.is_accumulating for each in positions)
    has_backward = any(backwards for _, backwards, _ in counts)
    # Gradients that a step has used are of no more use, and some ranks may have cleared them already.
    clears = has_backward and (is_broken_off or (is_uneven and not is_accumulating))
    models: dict[Key, list[Model]] = {}
    for position in positions:
        for key, model in position.models.items():
            models.setdefault(key, []).append(model)
    to_reset = {
        key for key, sides in models.items() if is_broken_off and any(m.is_active or m.is_reducing for m in sides)
    }
    floats = positions[0].floats
    rates = {name for name in floats if all(each.floats.get(name) == floats[name] for each in positions)}
    return Damage(
        is_broken_off=is_broken_off,
        is_uneven=is_uneven,
        is_accumulating=is_accumulating,
        is_torn=any(each.is_torn for each in positions),
        has_several_batches=any(each.has_several_batches for each in positions),
        has_replays=any(each.replays for each in positions),
        is_watched=is_watched,
        is_guarded=all(each.is_guarded for each in positions),
        aborted={rank for rank, each in enumerate(positions) if each.has_aborted_work},
        optimizers=list(dict.fromkeys(key for each in positions for key in each.optimizers)),
        scalers={optimizer: scaler for each in positions for optimizer, scaler in each.scalers.items()},
        variables=rates.union(*(each.changed for each in positions)) if is_uneven else set(),
        progress=[(each.counts[0], each.is_half_updated) for each in positions],
        passes=[sum(each.counts[1:]) for each in positions],
        raised={rank for rank, each in enumerate(positions) if each.has_raised},
        uneven_hooks={key for key in to_reset if len({model.hook_iterations for model in models[key]}) > 1},
        gradients_to_clear={key for each in positions for key in each.written} if clears else set(),
        models_to_reset=to_reset,
        reducers_to_rebuild={key for key in to_reset if _needs_new_reducer(models[key])},
        models_to_send_buffers={key for key, sides in models.items() if any(m.will_send_buffers for m in sides)},
    )


def _in_a_pass(position: Position) -> Position:
    models = {key: replace(model, is_active=True) for key, model in position.models.items()}
    return replace(position, counts=(0, 1, 1), is_midway=True, is_accumulating=True, models=models)


def _needs_new_reducer(sides: Sequence[Model]) -> bool:
    """DDP regroups its gradients in its second iteration, and a failure there can leave the ranks disagreeing."""
    regrouped, shapes = ({model.layout[index] for model in sides} for index in (0, 1))
    is_learning = any(model.is_learning_graph or model.steps_in_reducer for model in sides)
    return is_learning or len(shapes - {""}) > 1 or ("" in shapes and len(regrouped) > 1)
