"""Takes all of a rank's variables, one by one, and leaves out those whose pickling fails or hangs."""

import contextlib
import ctypes
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from hpc_session.engine import faults
from hpc_session.engine.compat import trainers, zero
from hpc_session.engine.saving import discovery, object_states, pickling
from hpc_session.engine.saving.discovery import Found
from hpc_session.engine.saving.pickling import Collector, LostGpu, Reference, Scope, VariablePickler
from hpc_session.engine.saving.tensor_files import Blob
from hpc_session.engine.training.objects.object_registry import parameters_of
from hpc_session.protocol import messages, timeouts
from hpc_session.protocol.save_format import TRAINING_KINDS, Omission, SavedVariable
from hpc_session.util.units import format_duration

ON_LOST_GPU = "it was on a GPU whose CUDA context broke"
_HANGS = f"its pickling stood still for {format_duration(timeouts.TO_PICKLE)}"


class GivenUp(BaseException):
    """Ends a thread that nobody waits for any more."""


class _Cycle(Exception):
    """A variable refers back to one that is being pickled, so it must be a part of that."""


@dataclass
class Facts:
    """What the rank knows besides the values."""

    cells: Mapping[str, str]  # that have made the variables
    steps_of: Callable[[Any], int]
    progress_of: Callable[[Any], trainers.TrainerProgress | None]
    with_gradients: bool
    prepare_thread: Callable[[], None]


@dataclass
class _Attempt:
    found: Found
    collector: Collector
    has_state: bool = False


class VariableCapture:
    def __init__(self, found: list[Found], scope: Scope, facts: Facts) -> None:
        self.found = found
        self.variables: dict[str, SavedVariable] = {}
        self.left_out: dict[str, Omission] = {}
        self.blobs: dict[str, Blob] = {}
        self._scope, self._facts = scope, facts
        self._roots = {id(each.value): each for each in reversed(found) if pickling.has_identity(each.value)}
        self._active: list[_Attempt] = []
        self._brought_forward: set[str] = set()
        self._hung: set[tuple[str, bool]] = set()  # each with whether its state was taken first
        self._worker: threading.Thread | None = None
        self._worked_at, self._on_work, scope.on_work = 0.0, scope.on_work, self._note_work
        self._engines = {id(each.value.module) for each in found if zero.is_engine(each.value)}

    def take(self, those: list[Found]) -> None:
        """In a thread, which is left behind if a variable's own code hangs."""
        errors: list[BaseException] = []

        def work() -> None:
            try:
                self._facts.prepare_thread()
                for each in those:
                    self._note_work()
                    self._take(each)
            except GivenUp:
                return
            except BaseException as error:
                errors.append(error)

        while not errors and not all(map(self._is_done, those)):
            self._active, self._worked_at = [], time.monotonic()
            worker = self._worker = threading.Thread(target=work, name="hpc-pickle", daemon=True)
            worker.start()
            while worker.is_alive() and time.monotonic() - self._worked_at < timeouts.TO_PICKLE:
                worker.join(0.05)
            self._worker = None
            if worker.is_alive():
                self._hung.update((each.found.name, each.has_state) for each in self._active[-1:])
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(worker.ident or 0), ctypes.py_object(GivenUp))
                self._on_work()
        if errors:
            raise errors[0]

    def _note_work(self) -> None:
        if threading.current_thread() is not self._worker:
            raise GivenUp
        self._worked_at = time.monotonic()
        self._on_work()

    def _is_done(self, found: Found) -> bool:
        return found.name in self.variables or found.name in self.left_out

    def _take(self, found: Found) -> None:
        if self._is_done(found):
            return
        cell, active = self._facts.cells.get(found.holder or found.name, ""), self._active
        active.append(attempt := _Attempt(found, Collector(self._scope)))
        try:
            if (found.name, False) in self._hung:
                raise TimeoutError(_HANGS)
            self.variables[found.name] = self._stored(attempt, SavedVariable(found.name, found.kind, cell=cell))
            self.blobs |= attempt.collector.blobs
        except _Cycle:
            raise
        except (Exception, SystemExit) as error:
            self._note_work()
            is_lost, is_training_state = self._is_for_lost_gpu(error), found.kind in TRAINING_KINDS
            cause: Literal["rank_lost", "cannot_pickle"] = "rank_lost" if is_lost else "cannot_pickle"
            problem = ON_LOST_GPU if is_lost else _explain(found, error)
            self.left_out[found.name] = Omission(found.name, cause, problem, cell, is_training_state)
        finally:
            active.pop()

    def _is_for_lost_gpu(self, error: BaseException) -> bool:
        """A scaler reads its own tensors."""
        return isinstance(error, LostGpu) or (self._scope.has_lost_gpu and "CUDA" in faults.summary(error))

    def _stored(self, attempt: _Attempt, saved: SavedVariable) -> SavedVariable:
        found, collector, owners = attempt.found, attempt.collector, self._scope.owners
        value, owner = found.value, owners.get(id(found.value))
        is_alias = owner is not None and not (owner[0][0] == "part" and "@" in owner[0][2])
        saved.holder, saved.path, saved.is_local = found.holder, found.path, found.is_local
        parts = {}
        if found.kind in TRAINING_KINDS and is_alias:
            saved.kind = "value"
        elif found.kind in TRAINING_KINDS:
            if found.kind == "model":
                object_states.reshard(value)
            parts = {path: part for path, part in discovery.parts(value).items() if id(part) not in owners}
            collector.seen.update({id(part): part for part in (value, *parts.values())})
            self._take_state(attempt, saved)
        pickler, attempt.has_state = VariablePickler(collector, self._meet), bool(saved.state)
        try:
            if (found.name, True) in self._hung:
                raise TimeoutError(_HANGS)
            saved.pickle = pickler.store_object(found)
        except Exception as error:
            if not saved.state or isinstance(error, _Cycle) or self._is_for_lost_gpu(error):
                raise
            saved.problem = _explain(found, error)
        self._note_work()
        saved.type = object_states.name_of_type(value) if saved.state else type(value).__name__
        saved.tensors, saved.keys, saved.needs = collector.tensors, sorted(collector.blobs), list(collector.needs)
        saved.checksum = saved.checksum or ("" if found.kind == "settings" else saved.pickle)
        saved.is_replica |= is_alias and self.variables[owner[0][1]].is_replica if owner else False
        self._own(found, saved, parts, pickler)
        return saved

    def _own(self, found: Found, saved: SavedVariable, parts: dict[str, Any], pickler: VariablePickler) -> None:
        """From now on, other pickles refer to this variable's objects. Those inside one that may be filled can't be."""
        owners = self._scope.owners
        if pickling.has_identity(found.value):
            owners.setdefault(id(found.value), (("variable", found.name), found.value))
        for path, part in parts.items():
            owners.setdefault(id(part), (("part", found.name, path), part))
        seen = self._active[-1].collector.seen
        for identity, (index, each) in pickler.memo.copy().items() if saved.pickle else ():
            if identity in seen and (not saved.state or identity in self._roots):
                owners.setdefault(identity, (("object", found.name, saved.pickle, index), each))
        for place, tensor in pickler.storages.items():
            if id(tensor) in owners:
                self._scope.storages.setdefault(place, tensor)

    def _meet(self, value: Any) -> Reference | None:
        """Another variable's value gets its own pickle first, so that it can be restored without this one."""
        *outer, attempt = self._active
        if any(id(value) in each.collector.seen for each in outer):
            raise _Cycle
        other = self._roots.get(id(value))
        if other and id(value) not in attempt.collector.seen and value is not attempt.found.value:
            if other.name not in self._brought_forward:
                self._brought_forward.add(other.name)
                with contextlib.suppress(_Cycle):
                    self._take(other)
            if owner := self._scope.owners.get(id(value)):
                return owner[0]
            if failure := self.left_out.get(other.name):
                raise (
                    LostGpu
                    if failure.cause == "rank_lost"
                    else TypeError(f"it holds {other.name}, which can't be saved")
                )
        attempt.collector.seen[id(value)] = value
        return None

    def _take_state(self, attempt: _Attempt, saved: SavedVariable) -> None:
        value, collector, facts = attempt.found.value, attempt.collector, self._facts
        is_replicated = self._scope.constructions.is_replicated
        equal: object = None
        if saved.kind == "model":
            state = object_states.of_model(value, collector, facts.with_gradients)
            trained = [each for each in value.parameters() if each.requires_grad]
            saved.is_replica = id(value) in self._engines or (bool(trained) and all(map(is_replicated, trained)))
            whole = [collector.tensors[name] for name in state["shapes"] if name in collector.tensors]
            equal = state["shapes"], [each.key for each in whole if each.whole is None]
        elif saved.kind == "optimizer":
            state, saved.steps = (
                object_states.of_optimizer(value, collector),
                facts.steps_of(discovery.innermost(value)),
            )
            saved.is_replica = not zero.is_engine(value) and all(
                is_replicated(p) for p in parameters_of(value) if p.requires_grad
            )
        elif saved.kind == "helper":
            state, saved.is_replica = object_states.of_helper(value), True
        else:
            progress = facts.progress_of(value)
            state, saved.steps, saved.is_replica = (
                object_states.of_trainer(progress, collector),
                progress.step if progress else 0,
                not trainers.world_of(value),
            )
            equal = (saved.steps,)  # the rest holds each rank's own times
        saved.state = VariablePickler(collector, self._meet).store(state)
        whole_keys = [each.key for each in collector.tensors.values() if each.whole is None]
        saved.checksum = pickling.checksum(equal or saved.state, whole_keys if saved.kind != "model" else None)


def _explain(found: Found, error: BaseException) -> str:
    faults.log(f"{found.name} could not be pickled:\n{''.join(traceback.format_exception(error, limit=-3))}")
    return messages.printable(pickling.describe(error))
