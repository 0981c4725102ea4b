"""Lets training go on after a failed cell, from a step that really completed.

A repair is collective, and has four rounds. In each, every rank reports, one pure function
decides on all the reports, and every rank acts on that decision.

1. `damage` finds what is half done, and `iterations` drops it. If the ranks have got equally far, that is all.
2. `replica_sync` judges each optimizer that has stepped: its state is equal, or is copied from a rank that is known to
   be right, or is left alone and named.
3. `loop_report` says where the loop stands.
4. The user's own variables that move along with the training are compared. They are only ever named.
"""

import contextlib
import functools
import gc
import traceback
from collections.abc import Iterator

import torch
from msgspec.structs import replace
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hpc_session.engine import faults, switches
from hpc_session.engine.groups.exchange import Exchange
from hpc_session.engine.groups.group import Group
from hpc_session.engine.training import damage
from hpc_session.engine.training.damage import Damage, Position
from hpc_session.engine.training.objects import checksums, copying, state_tree
from hpc_session.engine.training.objects.object_registry import Key
from hpc_session.engine.training.observer import Observer
from hpc_session.engine.training.repair import loop_report, replica_sync, user_state_diff
from hpc_session.engine.training.repair.replica_sync import ReplicaReport, Verdict
from hpc_session.engine.training.repair.reports import Reporter
from hpc_session.protocol import messages, rank_link
from hpc_session.protocol.capabilities import CAPABILITIES
from hpc_session.protocol.outcomes import Remark

_CLEARED = Remark("gradients_cleared", "The gradients of the unfinished step were cleared.")
_CLEARED_ALL = Remark(
    "gradients_cleared",
    "The gradients of the unfinished step were cleared, also those accumulated before. Go on from its first batch.",
)
_TORN = Remark(
    "half_updated",
    "Optimizers step during this backward pass, and it was broken off. So some weights may have been updated and "
    "others not. Load a checkpoint, or make the model and its optimizers again.",
)
_UNCHECKED = Remark(
    "unchecked",
    "The training is not watched, so nothing has checked that the ranks finished the same step. If this cell trained, "
    "`%hpc_ddp compare` shows what differs.",
)
_SMALL_WORLD = Remark(
    "unchecked", "What trained in this cell was not repaired, and may differ among its ranks. Make it again."
)
_DROPPED = Remark(
    "step_dropped",
    "Any step that was under way is lost, also if an earlier cell began it. Begin it again with zero_grad().",
)
_KEPT = Remark(
    "gradients_kept",
    "The unfinished step has left gradients, as it would in a plain kernel. Call zero_grad() before you train on.",
)


class Repair:
    def __init__(self, order: rank_link.Recover, group: Group, observer: Observer, exchange: Exchange) -> None:
        self._order, self._group, self._observer, self._exchange = order, group, observer, exchange
        self._registry, self._steps, self._variables = observer.registry, observer.steps, observer.variables
        self._reporter = Reporter(observer)
        self._notes: list[Remark] = []

    def run(self, ending: rank_link.Finished | None, has_aborted_work: bool) -> list[Remark]:
        """`ending` is None on a rank that did not run the cell. Returns what the user must know."""
        was_aborted = self._order.generation is not None
        if ending is None:
            self._observer.begin_counting()
        position = self._position(ending, has_aborted_work)
        found = self._exchange.decide(
            position, functools.partial(damage.assess, was_aborted=was_aborted), (Position, Damage)
        )
        self._notes += self._observer.iterations.drop(found, was_aborted)
        if found.is_broken_off or was_aborted:
            costs = [each.after_failure for name, each in CAPABILITIES.items() if not switches.is_on(name)]
            self._notes += [Remark("unchecked", cost) for cost in costs if cost]
        if self._order.world:  # the ranks were not meant to be equal
            return self._notes + [_SMALL_WORLD] * (self._order.world > 1 and found.is_uneven and any(found.passes))
        if not found.is_watched:
            return self._notes + [_DROPPED] * found.is_broken_off + [_UNCHECKED]
        known = self._registry.keyed(Optimizer)
        optimizers = {key: known[key] for key in found.optimizers if key in known}
        if found.is_torn:
            self._notes.append(_TORN)
        if found.is_uneven or found.aborted:
            verdicts = self._level(optimizers, found, position.has_raised)
            named = self._name_position(ending, sources := self._sources(found, verdicts))
            self._name_variables([optimizers[key] for key in verdicts], found, sources, named)
        else:
            for optimizer in optimizers.values():
                outline = self._reporter.outline(optimizer, self._reporter.schedulers(optimizer), has_raised=True)
                self._notes += replica_sync.missed_steps(outline)
            self._name_position(ending, [0])
        if found.is_accumulating and found.is_broken_off:
            self._notes.append(_CLEARED_ALL if found.has_several_batches else _CLEARED)
        elif found.is_accumulating and found.optimizers:
            self._notes.append(_KEPT)
        return self._notes

    def _position(self, ending: rank_link.Finished | None, has_aborted_work: bool) -> Position:
        steps, iterations = self._steps, self._observer.iterations
        gc.collect()  # so that all ranks have dropped the same dead models
        optimizers, scalers = self._registry.keyed(Optimizer), self._registry.keyed(torch.amp.GradScaler)
        models = self._registry.keyed(DistributedDataParallel)
        return Position(
            counts=(steps.done, steps.backwards, steps.forwards.total()),
            ending=self._observer.describe_ending(ending),
            has_raised=ending is None or ending.kind == "error",
            is_midway=iterations.is_midway(),
            is_half_updated=steps.is_half_updated,
            is_accumulating=steps.backwards > steps.backwards_at_step,
            has_aborted_work=has_aborted_work,
            replays=self._observer.boundary.replays,
            is_torn=iterations.is_torn(),
            has_several_batches=steps.whole_backwards > steps.done + 1 or steps.backwards > steps.backwards_at_step + 1,
            is_watched=switches.is_on("training"),
            is_guarded=self._observer.is_guarded,
            optimizers=[key for key, optimizer in optimizers.items() if optimizer in steps.tallies],
            scalers={
                key: scaler_key
                for key, optimizer in optimizers.items()
                for scaler_key, scaler in scalers.items()
                if steps.scalers.get(optimizer) is scaler
            },
            written=[key for key, owner in iterations.owners().items() if iterations.has_written(owner)],
            changed=self._observer.user_state.changed() if switches.is_on("training") else set(),
            floats=self._observer.user_state.floats or {},
            models={key: iterations.describe(model) for key, model in models.items()},
        )

    def _level(self, optimizers: dict[Key, Optimizer], found: Damage, has_raised: bool) -> dict[Key, Verdict]:
        """Returns the verdicts on the optimizers that all ranks have."""
        spec, pieces, reports = self._group.spec, {}, {}
        for key, optimizer in optimizers.items():
            with self._checking(self._variables.name_of(optimizer) or "An optimizer"):
                pieces[key] = self._reporter.pieces(optimizer, found.scalers.get(key))
                reports[key] = self._reporter.report(optimizer, pieces[key], has_raised, bool(found.aborted))
                reports[key].may_hold_garbage = spec.rank in found.aborted and not found.is_guarded
        may_copy = self._order.may_copy and (found.is_guarded or not found.aborted)
        rule = functools.partial(_judge, found=found, may_copy=may_copy)
        verdicts, untracked = self._exchange.decide(
            reports, rule, (dict[Key, ReplicaReport], tuple[dict[Key, Verdict], list[Remark]])
        )
        for key, verdict in verdicts.items():
            try:
                if verdict.source is not None:
                    copying.copy(
                        {part: pieces[key][part].content for part in verdict.parts}, verdict.source, self._group
                    )
            except copying.CopyRefused as refusal:
                assert verdict.if_refused
                self._notes.append(
                    replace(verdict.if_refused, text=verdict.if_refused.text.replace("{}", str(refusal)))
                )
                continue
            if verdict.total:
                self._steps.totals[optimizers[key]] = verdict.total
            self._notes += verdict.notes
        self._notes += untracked
        return verdicts

    def _sources(self, found: Damage, verdicts: dict[Key, Verdict]) -> list[int]:
        """The ranks that the user may go on from."""
        advised = [verdict.advised for verdict in verdicts.values() if verdict.advised is not None]
        # Without the guard, or without a step to wait in, weights may have taken in what an abort has left.
        is_guarded = found.is_guarded and any(steps for steps, _ in found.progress)
        doubted = set() if is_guarded or (verdicts and not advised) else found.aborted
        return user_state_diff.furthest(found, doubted, advised[-1] if advised else None)

    def _name_position(self, ending: rank_link.Finished | None, sources: list[int]) -> set[str]:
        """Returns the counters that it has advised on."""
        standing = loop_report.Standing(None, steps=0, has_left_loop=True)
        with self._checking("The loop's position"):
            standing = self._reporter.standing(has_ended=not ending or ending.kind == "ok")
        remarks = self._exchange.decide(
            standing, functools.partial(loop_report.describe, sources=sources), (loop_report.Standing, list[Remark])
        )
        if any(each.kind in ("steps_differ", "half_updated") for each in self._notes):  # it can't go on from here
            return set()
        self._notes += remarks
        return {name for each in remarks if each.kind == "counters_ahead" for name in each.names}

    def _name_variables(self, judged: list[Optimizer], found: Damage, sources: list[int], named: set[str]) -> None:
        numbers = self._variables.numbers(int, float)
        values: dict[str, float | str] = {
            name: _sendable(value) for name, value in numbers.items() if name in found.variables - named
        }
        with self._checking("Your other models"):
            models = self._reporter.other_replicas(judged)
            if all(map(self._observer.history.is_replicated, judged)):  # shards belong to models in their own ways
                followers = self._observer.user_state.followers()
                models |= {name: weights for name, weights in followers.items() if name in found.variables}
            values |= {name: str(checksums.of_tree(weights)) for name, weights in models.items()}
            for optimizer in self._observer.user_state.captured if found.has_replays else ():
                name, state = self._variables.name_of(optimizer), state_tree.of_optimizer(optimizer)
                values |= {name: str(checksums.of_tree(state.tree))} if name else {}
        self._notes += self._exchange.decide(
            values,
            functools.partial(user_state_diff.describe, sources=sources),
            (dict[str, int | float | str], list[Remark]),
        )

    @contextlib.contextmanager
    def _checking(self, what: str) -> Iterator[None]:
        """Whatever the user's objects do when they are looked at, this rank must take part in the next round."""
        try:
            yield
        except Exception as error:
            faults.log(traceback.format_exc())
            note = f"{what} could not be checked ({error!r:.200}), and may differ among the ranks."
            self._notes.append(Remark("unchecked", messages.printable(f"{note} Use `%hpc_ddp compare`.")))


def _sendable(number: float) -> float | str:
    """An integer of more than 64 bits goes as a checksum."""
    return str(checksums.of_text(hex(number))) if isinstance(number, int) and number.bit_length() > 63 else number


def _judge(
    everyone: list[dict[Key, ReplicaReport]], found: Damage, may_copy: bool
) -> tuple[dict[Key, Verdict], list[Remark]]:
    """Also returns what to say of the steps that no verdict accounts for."""
    verdicts = {}
    for key in found.optimizers:
        reports = {rank: each[key] for rank, each in enumerate(everyone) if key in each}
        # A loop that makes a new optimizer gives it the key of the one before.
        if len(reports) == len(everyone) and len({each.first for each in reports.values()} - {None}) <= 1:
            verdicts[key] = replica_sync.judge(reports, may_copy)
    others = {
        (
            steps - sum(own[key].steps for key in verdicts),
            is_half_updated and not any(own[key].is_half_updated for key in verdicts),
        )
        for own, (steps, is_half_updated) in zip(everyone, found.progress, strict=True)
    }
    is_accounted_for = found.is_torn or (len(others) == 1 and not any(is_open for _, is_open in others))
    return verdicts, [] if is_accounted_for else replica_sync.untracked(found.progress)
