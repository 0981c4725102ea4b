"""Lets a learning rate that was set in a pause last, although most schedulers would overwrite it at their next step."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hpc_session.engine.training.objects import object_registry
from hpc_session.engine.training.observer import Observer
from hpc_session.engine.training.steps import Listener
from hpc_session.protocol.outcomes import Remark
from hpc_session.util.wording import join

# What torch's and DeepSpeed's schedules compute each step's rate from: in a parameter group, and in the scheduler.
_IN_A_GROUP = ("initial_lr", "max_lr", "min_lr", "swa_lr")
_FOR_EACH_GROUP = ("base_lrs", "max_lrs", "min_lrs", "delta_lrs", "org_lrs")
_FLOOR, _PROGRESS = "eta_min", ("last_epoch", "last_batch_iteration")
_OVERWRITTEN = Remark(
    "rate_overwritten",
    "The loop has overwritten your learning rate. Pause again, and change what it computes that from.",
)


class _Change(NamedTuple):
    group: dict[str, Any]
    old: float
    new: float


@dataclass
class _AtPause:
    optimizer: Any
    rates: list[float]
    schedule: list[object]


class RateKeeper(Listener):
    def __init__(self, observer: Observer, say: Callable[[Remark], None]) -> None:
        self._observer, self._say = observer, say
        self._at_pause: list[_AtPause] = []
        self._of_deepspeed: list[Any] = []
        self._watched: list[tuple[Any, _Change]] = []  # each with its optimizer

    def record(self, objects: Sequence[Any]) -> None:
        self._of_deepspeed = [each for each in objects if type(each).__module__ == "deepspeed.runtime.lr_schedules"]
        optimizers = self._observer.registry.all(Optimizer)
        self._at_pause = [_AtPause(each, _rates(each), self._schedule(each)) for each in optimizers]

    def _schedulers(self, optimizer: Any) -> list[Any]:
        known = [*self._observer.registry.all(LRScheduler), *self._of_deepspeed]
        return [each for each in known if hasattr(each, "optimizer") and object_registry.drives(each, optimizer)]

    def _schedule(self, optimizer: Any) -> list[object]:
        """It changes if the user loads a checkpoint, or changes the schedule itself."""
        holders = [*optimizer.param_groups, *map(vars, self._schedulers(optimizer))]
        names = (*_IN_A_GROUP, *_FOR_EACH_GROUP, _FLOOR, *_PROGRESS)
        return [(id(each), copy.deepcopy([each.get(name) for name in names])) for each in holders]

    def keep(self, goes_on: bool) -> list[Remark]:
        remarks, seen, self._watched = [], set(), []
        for before in self._at_pause:
            optimizer = before.optimizer
            groups = list(map(_Change, optimizer.param_groups, before.rates, _rates(optimizer)))
            # A wrapper, such as Accelerate's, shares its optimizer's groups.
            if (changes := [each for each in groups if each.old != each.new]) and id(groups[0].group) not in seen:
                is_by_hand = self._schedule(optimizer) == before.schedule
                rest = _scale(self._schedulers(optimizer), groups) if is_by_hand else ""
                remarks.append(Remark("rate_changed", f"{_describe(groups)}{rest}"))
                seen.add(id(groups[0].group))
            self._watched += [(optimizer, each) for each in changes if goes_on]
        self._at_pause, self._of_deepspeed = [], []
        return remarks

    def before_writing(self, optimizer: Any) -> None:
        """A loop may compute the rate itself, before its step or after it."""
        if not self._watched:
            return
        is_lost = any(_is_undone(change) for owner, change in self._watched if owner is optimizer)
        if is_lost:
            self._say(_OVERWRITTEN)
        if is_lost or self._observer.steps.tally(optimizer).steps:
            self._watched = [each for each in self._watched if each[0] is not optimizer]


def _scale(schedulers: Sequence[Any], groups: Sequence[_Change]) -> str:
    """Returns what the user must know of it."""
    if not schedulers:
        return ""
    if any(each.old != each.new and not (each.old and each.new) for each in groups):
        return " Its scheduler will overwrite that, since a schedule can't be scaled from or to 0."
    factors = [each.new / each.old if each.old else 1.0 for each in groups]
    is_even = all(math.isclose(each, factors[0]) for each in factors)
    for (group, _, _), factor in zip(groups, factors, strict=True):
        group.update({key: group[key] * factor for key in _IN_A_GROUP if key in group})
    states: list[Any] = [vars(each) for each in schedulers]
    for own in states:
        for name in own.keys() & _FOR_EACH_GROUP:
            own[name] = [value * factor for value, factor in zip(own[name], factors, strict=False)]
        if is_even and own.get(_FLOOR):
            own[_FLOOR] *= factors[0]
    has_floor = not is_even and any(own.get(_FLOOR) for own in states)
    factor = next(each for each in factors if each != 1)
    floor = f", but not its {_FLOOR}, which all groups share" if has_floor else ""
    return f" The rest of the schedule is scaled by {factor:.3g} too{floor}."


def _describe(groups: Sequence[_Change]) -> str:
    first = next(each for each in groups if each.old != each.new)
    text = f"The learning rate is now {first.new:.3g}, in place of {first.old:.3g}."
    kept = [f"param_groups[{index}] still has {old:.3g}" for index, (_, old, new) in enumerate(groups) if old == new]
    return f"{text} But {join(kept[:3])}." if kept else text


def _is_undone(change: _Change) -> bool:
    """Whether the rate is nearer to the old one again."""
    rate, (_, old, new) = _rate(change.group), change
    if min(rate, old, new) <= 0:
        return abs(rate - old) < abs(rate - new)
    return abs(math.log(rate / old)) < abs(math.log(rate / new))


def _rate(group: dict[str, Any]) -> float:
    return float(group.get("lr") or 0)


def _rates(optimizer: Any) -> list[float]:
    return [_rate(group) for group in optimizer.param_groups]
