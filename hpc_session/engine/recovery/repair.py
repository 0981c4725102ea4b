"""Lets training go on after a failed cell, from a step that really completed.

Theory of operation. A repair is collective, and has three rounds. In each, every rank reports, one pure function
decides on all the reports, and every rank acts on that decision.

1. `damage` finds what is half done, and `iterations` drops it. If the ranks have got equally far, that is all.
2. `provenance` judges each optimizer that has stepped: its state is equal, or is copied from a rank that is known to
   be right, or is left alone and named.
3. The user's own counters, and models that no optimizer trains, are compared. They are only ever named.
"""

import functools
import gc
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from hpc_session.engine import training_private
from hpc_session.engine.recovery import damage, provenance
from hpc_session.engine.recovery.damage import Damage, Position
from hpc_session.engine.recovery.exchange import Exchange
from hpc_session.engine.recovery.group import Group
from hpc_session.engine.recovery.provenance import OPTIMIZER, WEIGHTS, Part, Report, Verdict
from hpc_session.engine.training import census, checksums, copying, state
from hpc_session.engine.training.census import Key
from hpc_session.engine.training.evidence import epoch_of
from hpc_session.engine.training.fingerprints import Fingerprint
from hpc_session.engine.training.observer import Observer
from hpc_session.protocol import messages

_CLEARED = "The gradients of the unfinished step were cleared."
_KEPT = "The unfinished step has left gradients, as it would in a plain kernel. Call zero_grad() before you train on."


class Repair:
    def __init__(self, order: messages.Recover, group: Group, observer: Observer, exchange: Exchange) -> None:
        self._order, self._group, self._observer, self._exchange = order, group, observer, exchange
        self._census, self._steps, self._variables = observer.census, observer.steps, observer.variables

    def run(self, ending: messages.Finished | None, has_aborted_work: bool) -> list[str]:
        """`ending` is None on a rank that did not run the cell. Returns what the user must know."""
        was_cut = self._order.generation is not None
        if ending is None:
            self._steps.begin_cell()
        position = self._position(ending, has_aborted_work)
        found = self._exchange.decide(position, functools.partial(damage.assess, was_cut=was_cut))
        notes = self._observer.iterations.drop(found, was_cut)
        if found.is_uneven:
            notes += self._level(found, has_raised=ending is None or ending.kind == "error")
        else:
            optimizers = self._census.keyed(Optimizer)
            for key in filter(optimizers.__contains__, found.optimizers):
                notes += provenance.missed_steps(self._outline(optimizers[key], self._schedulers(optimizers[key])))
        if found.is_accumulating and found.is_broken_off:
            notes.append(_CLEARED)
        elif found.is_accumulating and found.optimizers:
            notes.append(_KEPT)
        return notes

    def _position(self, ending: messages.Finished | None, has_aborted_work: bool) -> Position:
        steps, iterations = self._steps, self._observer.iterations
        gc.collect()  # so that all ranks have dropped the same dead models
        optimizers, scalers = self._census.keyed(Optimizer), self._census.keyed(torch.amp.GradScaler)
        models = self._census.keyed(DistributedDataParallel)
        return Position(
            counts=(steps.done, steps.backwards, steps.forwards.total()),
            ending=self._observer.describe_ending(ending),
            is_midway=iterations.is_midway(),
            is_accumulating=steps.backwards > steps.backwards_at_step,
            has_aborted_work=has_aborted_work,
            optimizers=[key for key, optimizer in optimizers.items() if optimizer in steps.tallies],
            scalers={
                key: scaler_key
                for key, optimizer in optimizers.items()
                for scaler_key, scaler in scalers.items()
                if steps.scalers.get(optimizer) is scaler
            },
            written=[key for key, owner in iterations.owners().items() if iterations.has_written(owner)],
            counters=self._variables.counters(),
            models={key: iterations.describe(model) for key, model in models.items()},
        )

    def _level(self, found: Damage, has_raised: bool) -> list[str]:
        known = self._census.keyed(Optimizer)
        optimizers = {key: known[key] for key in found.optimizers if key in known}
        states = {key: self._states(optimizer, found.scalers.get(key)) for key, optimizer in optimizers.items()}
        reports = {key: self._report(optimizers[key], states[key], found, has_raised) for key in optimizers}
        may_copy = self._order.may_copy and not (found.has_aborted_work and not self._group.spec.step_guard)
        rule = functools.partial(_judge, keys=found.optimizers, may_copy=may_copy)
        verdicts, furthest = self._exchange.decide(reports, rule)
        notes = []
        for key, verdict in verdicts.items():
            try:
                if verdict.source is not None:
                    copying.copy({part: states[key][part][1] for part in verdict.parts}, verdict.source, self._group)
            except copying.Refused as refusal:
                notes.append(verdict.if_refused.replace("{}", str(refusal)))
                continue
            if verdict.total:
                self._steps.totals[optimizers[key]] = verdict.total
            notes += verdict.notes
        name_differences = functools.partial(provenance.differing_variables, counters=found.counters, source=furthest)
        own = {name: value for name, value in self._variables.integers().items() if name in found.counters}
        if all(report.is_replicated for report in reports.values()):  # shards belong to models in their own ways
            own |= self._untrained_models()
        return notes + self._exchange.decide(own, name_differences)

    def _schedulers(self, optimizer: Any) -> dict[Key, tuple[Part, state.State]]:
        """Only the outermost: a chain's state includes its links."""
        schedulers, epochs = self._census.schedulers_of(optimizer), self._observer.evidence.of(optimizer).epochs
        links = {id(link) for scheduler in schedulers.values() for link in state.chain(scheduler)[1:]}
        found = {}
        for key, scheduler in schedulers.items():
            if id(scheduler) not in links:
                chain = state.chain(scheduler)
                past = [sum(each.get(id(link), 0) for link in chain) for each in epochs]
                now = sum(map(epoch_of, chain))
                has_missed = len(past) == 2 and past[0] != past[1] == now
                has_missed &= self._steps.backwards == self._steps.backwards_at_step
                part = Part(
                    self._variables.name_of(scheduler), "the scheduler", 0, epoch_of(chain[0]) or now, has_missed
                )
                found[key] = part, state.of_scheduler(scheduler)
        return found

    def _states(self, optimizer: Any, scaler_key: Key | None) -> dict[str, tuple[Part, state.State]]:
        """What a step of this optimizer changes, as far as it is replicated."""
        history, name_of = self._observer.evidence.of(optimizer), self._variables.name_of
        found = {}
        models = history.live_models
        if history.weights:
            names = [
                name_of(model() or module()) for model, module in zip(history.models, history.modules, strict=True)
            ]
            variable = " ".join(filter(None, names)) if all(names) else None
            found[WEIGHTS] = Part(variable, "the model"), state.State(history.weights)
        found[OPTIMIZER] = Part(name_of(optimizer), "the optimizer"), state.of_optimizer(optimizer, history.weights)
        found |= self._schedulers(optimizer)
        if scaler_key and (scaler := self._census.keyed(torch.amp.GradScaler).get(scaler_key)):
            found[scaler_key] = Part(name_of(scaler), "the scaler"), state.of_scaler(scaler)
        for key, average in self._census.keyed(AveragedModel).items():
            if any(_averages(average, model) for model in models):
                found[key] = (
                    Part(name_of(average), "the average", 0, int(average.n_averaged)),
                    state.of_average(average),
                )
        return found

    def _outline(self, optimizer: Any, states: dict[str, tuple[Part, state.State]], has_raised: bool = True) -> Report:
        tally, parts = self._steps.tally(optimizer), {key: part for key, (part, _) in states.items()}
        return Report(parts, tally.steps, self._steps.totals.get(optimizer, 0), tally.is_torn, has_raised)

    def _report(
        self, optimizer: Any, states: dict[str, tuple[Part, state.State]], found: Damage, has_raised: bool
    ) -> Report:
        report, history = self._outline(optimizer, states, has_raised), self._observer.evidence.of(optimizer)
        report.is_replicated = self._observer.evidence.is_replicated(optimizer)
        if not report.is_replicated:
            return report
        for key, (part, content) in states.items():
            report.parts[key] = replace(part, checksum=checksums.of_tree(content.tree))
        trained = [parameter for parameter in census.parameters_of(optimizer) if parameter.requires_grad]
        report.has_own_weights = len(trained) > len(history.weights)
        report.non_finite = checksums.count_non_finite(history.weights)
        report.backwards, report.backwards_at_step = self._steps.backwards, history.backwards
        prints = {step: each.read() for step, each in history.fingerprints.items()}
        now = Fingerprint(history.weights, report.steps, may_wait=True).read()
        if not report.steps and not report.is_torn:
            prints[0] = now
        report.is_sound = history.was_reduced and not (found.has_aborted_work and prints.get(report.steps) != now)
        # A schedule that began at another rate on each rank is meant to differ.
        rates = repr(
            [group.get("initial_lr") for group in optimizer.param_groups if isinstance(group.get("lr"), float)]
        )
        report.fingerprints = {step: checksums.of_text(f"{value} {rates}") for step, value in prints.items()}
        return report

    def _untrained_models(self) -> dict[str, int]:
        """A checksum of each that no optimizer trains, such as an average that the user's own code keeps."""
        values = {}
        trained = {id(p) for optimizer in self._census.all(Optimizer) for p in census.parameters_of(optimizer)}
        for name, module in self._variables.modules().items():
            weights = [p for p in module.parameters() if type(p.data) is torch.Tensor and not p.is_meta]
            if weights and trained.isdisjoint(map(id, module.parameters())):
                values[name] = checksums.of_tree(weights)
        return values


def _averages(average: Any, model: Any) -> bool:
    shapes = [parameter.shape for parameter in model.parameters()]
    is_whole = len(training_private.reduced_parameters(model)) == sum(p.requires_grad for p in model.parameters())
    return is_whole and shapes == [parameter.shape for parameter in average.module.parameters()]


def _judge(everyone: list[dict[Key, Report]], keys: list[Key], may_copy: bool) -> tuple[dict[Key, Verdict], int]:
    """Also returns a rank that got furthest."""
    verdicts, furthest = {}, 0
    for key in keys:
        if reports := {rank: each[key] for rank, each in enumerate(everyone) if key in each}:
            verdicts[key] = provenance.judge(reports, len(everyone), may_copy)
            furthest = provenance.leaders(reports)[0]
    return verdicts, furthest
