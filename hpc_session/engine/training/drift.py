"""Sends fingerprints of DDP's replicas to the coordinator, which says when they have drifted apart."""

import contextlib
import threading
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from hpc_session.engine import faults
from hpc_session.engine.compat import ddp, groups
from hpc_session.engine.groups.group import Group
from hpc_session.engine.training.objects.fingerprints import FingerprintSampler, PendingFingerprint
from hpc_session.engine.training.objects.object_registry import ObjectRegistry
from hpc_session.engine.training.objects.variables import Variables
from hpc_session.engine.training.step_history import StepHistory
from hpc_session.engine.training.steps import Listener, Steps
from hpc_session.protocol import traces

SWITCH = "hpc_ddp_watch"
# Ranks are probed at slightly different moments. So that some steps are sent by all, however short a step is, each
# keeps the latest few of every step, of every 16th, and so on.
_EVERY = (4096, 256, 16, 1)
_FIRST = 2  # steps of a cell, which show the cause best


class DriftWatch(Listener):
    def __init__(
        self,
        group: Group,
        known: ObjectRegistry,
        steps: Steps,
        history: StepHistory,
        variables: Variables,
        cell: Callable[[], int],
    ) -> None:
        self._group, self._registry, self._steps, self._history = group, known, steps, history
        self._variables, self._cell = variables, cell
        self._lock = threading.Lock()
        self._unsent: dict[tuple[int, str, str, int], deque[tuple[traces.Fingerprint, PendingFingerprint]]] = (
            defaultdict(lambda: deque(maxlen=3))
        )
        self._labels = WeakIdKeyDictionary()  # each model's key and name
        self._series: dict[int | None, str] = {}  # by each optimizer's first step
        self._optimizers = Counter[str]()  # of each model. A sweep's models come and go under one key
        self._joins = WeakIdKeyDictionary()  # as they were when the cell began

    def begin_cell(self) -> None:
        self._labels.clear()
        self._series, self._optimizers = {}, Counter()
        for model in self._registry.all(DistributedDataParallel):
            self._joins[model] = ddp.latest_join(model)

    def after_step(self, optimizer: Any) -> None:
        with _guarded():
            history, tally = self._history.of(optimizer), self._steps.tally(optimizer)
            if not (models := history.live_models) or not all(map(self.is_watched, models)):
                return
            key, name = self._label(models[0])
            if tally.first not in self._series:
                self._optimizers[key] += 1
                self._series[tally.first] = f"optimizer {self._optimizers[key]}"
            series = self._series[tally.first]
            rates = [group.get("lr") for group in optimizer.param_groups]
            checksum = zlib.crc32(repr([rate for rate in rates if isinstance(rate, float | int)]).encode())
            for step in (0, 1) if tally.steps == 1 else (tally.steps,):
                if fingerprint := history.fingerprints.get(step):
                    label = traces.Fingerprint(key, name, series, step, 0, checksum, history.was_reduced)
                    every = 0 if step <= _FIRST else next(every for every in _EVERY if step % every == 0)
                    with self._lock:
                        self._unsent[self._cell(), key, series, every].append((label, fingerprint))

    def after_cell(self) -> None:
        """For weights that are updated by hand. Only after a cell that went well, on all ranks."""
        with _guarded(), contextlib.suppress(torch.OutOfMemoryError):
            stepped = {id(model) for each in self._steps.tallies for model in self._history.of(each).live_models}
            for model in self._registry.all(DistributedDataParallel) if self._steps.backwards else ():
                if self.is_watched(model) and id(model) not in stepped and not self._group.graphs.is_capturing:
                    key, name = self._label(model)
                    if not name:  # it may be garbage that only some ranks have collected
                        continue
                    fingerprint = FingerprintSampler(ddp.reduced_parameters(model)).take(0)
                    was_reduced = bool(self._steps.forwards[id(model.reducer)])
                    with self._lock:
                        label = traces.Fingerprint(key, name, f"end of {name}", None, was_reduced=was_reduced)
                        self._unsent[self._cell(), key, "end", 0].append((label, fingerprint))

    def _label(self, model: Any) -> tuple[str, str]:
        if model not in self._labels:
            key = next(key for key, item in self._registry.keyed(DistributedDataParallel).items() if item is model)
            self._labels[model] = key, self._variables.name_of(model) or ""
        label: tuple[str, str] = self._labels[model]
        return label

    def take_arrived(self) -> dict[int, list[traces.Fingerprint]]:
        """By cell, from any thread. Those that are still on their way from the GPU are left for the next time."""
        arrived = defaultdict(list)
        with self._lock, self._group.graphs.lock, contextlib.suppress(RuntimeError):  # a broken context is reported
            for key, queue in [] if self._group.graphs.is_capturing else list(self._unsent.items()):
                while queue and queue[0][1].has_arrived:
                    label, fingerprint = queue.popleft()
                    label.weights = fingerprint.read()
                    arrived[key[0]].append(label)
                if not queue:
                    del self._unsent[key]
        return {} if self._group.is_aborted else arrived

    def forget(self) -> None:
        with self._lock:
            self._unsent.clear()

    def is_watched(self, model: Any) -> bool:
        """Under Join a rank stops stepping early, and local SGD reduces only within subgroups."""
        is_silenced = any(not getattr(module, SWITCH, True) for module in (model, model.module))
        is_joining = ddp.latest_join(model) is not self._joins.get(model)
        is_alone = 1 in (self._group.creation.world, groups.world_of(model.process_group))
        return not (is_silenced or is_joining or is_alone or ddp.uses_local_sgd(model))


def _guarded() -> contextlib.AbstractContextManager[None]:
    return faults.guard("watch over the replicas", "Replicas that drift apart are no longer reported.")
