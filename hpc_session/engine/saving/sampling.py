"""Samples of the variables, taken while all ranks live, so that a save after a death knows which were equal.

A rank looks at the variables that a cell names or binds when the cell ends, and at all of them before steps 1, 2, 4, 8
and so on. It sends the coordinator a checksum of each that has changed. A look runs none of the user's code, reads a
bounded part of each value, and never waits for the GPU.
"""

import gc
import itertools
import re
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy
import torch
import xxhash
from torch.utils.data import DistributedSampler

from hpc_session.engine.compat import gil
from hpc_session.engine.saving import discovery, states
from hpc_session.engine.saving.plan import Evidence
from hpc_session.engine.saving.tensor_files import bytes_of
from hpc_session.engine.training.objects.variables import attributes_of, is_module
from hpc_session.protocol.save_format import RANDOM_STATES
from hpc_session.protocol.save_link import Moment, VariableSamples

AT_THE_END = 1 << 60  # of a cell
_UNREAD = 0  # in place of a checksum
_NODES, _NODES_OF_A_LOOK, _ITEMS, _WINDOW = 64, 4000, 6, 1024
_MOST_CAUTIOUS_FIRST: tuple[Evidence | None, ...] = ("differs", None, "counter", "equal", "absent")
_NAME = re.compile(r"[^\W\d]\w*")
_CODE = (type, types.ModuleType, torch.device)


class _GpuIsBusy(Exception):
    pass


def _windows(flat: Any) -> list[Any]:
    starts = {0} if len(flat) <= _WINDOW else {(len(flat) - _WINDOW) * third // 3 for third in range(4)}
    return [flat[start : start + _WINDOW] for start in sorted(starts)]


def sample_of_tensor(tensor: Any) -> bytes:
    if not states.is_plain(tensor):
        return b""
    tensor = states.local(tensor).as_subclass(torch.Tensor)
    if tensor.is_cuda and (
        torch.cuda.is_current_stream_capturing() or not gil.is_idle(torch.cuda.current_stream(tensor.device))
    ):
        raise _GpuIsBusy
    if not tensor.numel():
        return b""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return b"".join(map(bytes_of, _windows(tensor.as_strided((extent,), (1,)))))  # as it lies, which takes no kernel


def of_weights(parameters: list[Any]) -> int | None:
    """None while the GPU is busy."""
    try:
        return xxhash.xxh3_64_intdigest(b"".join(map(sample_of_tensor, parameters[:1] + parameters[-1:])))
    except _GpuIsBusy:
        return None


def _inspect(value: Any) -> tuple[object, Iterable[Any]]:
    """What is to be seen of the value itself, and what it holds."""
    kind = type(value)
    if kind in (int, float, bool, type(None)):
        return hash(value) if value == value and value is not None else None, ()
    if kind in (str, bytes):
        return (len(value), value[:200], value[-200:]), ()
    if issubclass(kind, torch.Tensor):
        return (tuple(value.shape) if states.is_plain(value) else None, sample_of_tensor(value)), ()
    if issubclass(kind, numpy.ndarray | numpy.generic):
        parts = _windows(value.flat) if not value.dtype.hasobject and kind is not numpy.memmap else []
        return (value.shape, [numpy.asarray(part).tobytes() for part in parts]), ()
    if is_module(value):
        parameters = list(torch.nn.Module.parameters(value))
        return None, parameters[:1] + parameters[-1:]
    if issubclass(kind, torch.optim.Optimizer):
        parameters = [each for group in attributes_of(value).get("param_groups", ()) for each in group["params"]]
        return None, parameters[:1] + parameters[-1:]
    if kind is types.FunctionType:
        cells = [held for cell in value.__closure__ or () for held in gc.get_referents(cell)]
        return None, [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *cells]
    if issubclass(kind, type) and value.__module__ == "__main__":
        return None, [each for name, each in vars(value).items() if name[0] != "_" or type(each) is types.FunctionType]
    if issubclass(kind, _CODE):
        return None, ()
    if kind is torch.Generator:
        return value.initial_seed(), ()
    if issubclass(kind, list | tuple):
        base: Any = list if issubclass(kind, list) else tuple
        size = base.__len__(value)
        return size, [
            base.__getitem__(value, index * (size - 1) // (_ITEMS - 1)) for index in range(_ITEMS if size else 0)
        ]
    if kind in (set, frozenset, deque):
        return len(value), itertools.islice(value, _ITEMS)
    if kind is range:
        return repr(value), ()
    entries = value if issubclass(kind, dict) else attributes_of(value)
    items = itertools.islice(dict.items(entries), _NODES // 2)
    follows_rank = issubclass(kind, DistributedSampler)  # a restore sets its rank anew, and all ranks set its epoch
    return dict.__len__(entries), [each for key, each in items if not (follows_rank and key in ("rank", "epoch"))]


def sample_of(value: Any) -> tuple[int | None, int]:
    """Its checksum, or None if it can't be read now; and how many objects were looked at."""
    seen, queue = list[object](), deque([value])
    try:
        while queue and len(seen) < _NODES:
            own, inside = _inspect(each := queue.popleft())
            seen.append((type(each).__name__, own))
            queue.extend(inside)
    except (_GpuIsBusy, RuntimeError):  # or a thread has changed it meanwhile
        return None, len(seen)
    return xxhash.xxh3_64_intdigest(repr(seen).encode()) >> 1, len(seen)


class VariableSampler:
    def __init__(self, variables: Callable[[], dict[str, Any]]) -> None:
        self.cells: dict[str, str] = {}  # that has last bound each variable
        self._variables = variables
        self._identities: dict[str, int] = {}
        self._history: dict[str, deque[tuple[Moment, int | None]]] = {}
        self._cell, self._named = "", set[str]()

    def begin_cell(self, name: str, source: str) -> None:
        self._cell, self._named = name, set(_NAME.findall(source[:100_000]))

    def note_bindings(self, variables: Mapping[str, Any]) -> list[str]:
        """Returns the names that were bound or deleted since the last time."""
        identities = dict(zip(variables, map(id, variables.values()), strict=True))
        if identities == self._identities:
            return []
        changed = [name for name, identity in identities.items() if self._identities.get(name) != identity]
        self.cells.update(dict.fromkeys(changed if self._cell else (), self._cell))
        changed, self._identities = changed + [name for name in self._identities if name not in identities], identities
        return changed

    def look(self, moment: Moment, compares: bool) -> VariableSamples | None:
        """`compares`: whether there are other ranks."""
        variables = self._variables()
        bound = self.note_bindings(variables)
        if not compares:
            return None
        is_end = moment[1] == AT_THE_END
        names = [*bound, *(sorted(self._named & variables.keys()) if is_end else reversed(variables))]
        if not is_end or any("seed" in name for name in self._named):
            names.insert(0, RANDOM_STATES)
        changed, budget = {}, _NODES_OF_A_LOOK
        for name in dict.fromkeys(names):
            checksum, cost = self._sample(name, variables) if budget > 0 else (None, 0)
            budget -= cost
            history = self._history.setdefault(name, deque(maxlen=4))
            latest = history[-1][1] if history else None
            if checksum is None and (name in variables or name == RANDOM_STATES):
                checksum = _UNREAD if name in bound else latest
            if checksum != latest:
                history.append((moment, checksum))
                changed[name] = checksum
        return VariableSamples(moment, changed) if changed or not is_end else None

    def _sample(self, name: str, variables: Mapping[str, Any]) -> tuple[int | None, int]:
        if name == RANDOM_STATES:
            return sample_of(torch.get_rng_state())
        return sample_of(variables[name]) if name in variables else (None, 0)

    def evidence(self, found: Iterable[discovery.Found], lost: Mapping[int, VariableSamples]) -> dict[str, Evidence]:
        """A variable that nothing is known of is left out."""
        variables, result = self._variables(), dict[str, Evidence]()
        for each in found if lost else ():
            name = each.holder or each.name
            now = self._sample(name, variables)[0]
            verdicts = {self._compare(name, now, type(each.value) is int, samples) for samples in lost.values()}
            verdict = next(filter(verdicts.__contains__, _MOST_CAUTIOUS_FIRST))
            if verdict := "differs" if "absent" in verdicts and len(verdicts) > 1 else verdict:
                result[each.name] = verdict
        return result

    def _compare(self, name: str, now: int | None, is_integer: bool, lost: VariableSamples) -> Evidence | None:
        """With a lost rank, as of that rank's last look."""
        own = [entry for entry in self._history.get(name, ()) if entry[0] <= lost.moment]
        then, theirs = own[-1][1] if own else None, lost.checksums.get(name)
        if then is not None and theirs is None and name != RANDOM_STATES:
            return "absent"
        if not then or not theirs:
            return None
        if then != theirs:
            return "differs"
        # What has changed between two steps, and stayed equal, follows the training on all ranks.
        has_moved_alike = (
            len(own) > 1 and all(checksum for _, checksum in own[-2:]) and own[-1][0][1] not in (1, AT_THE_END)
        )
        return "equal" if now == then or has_moved_alike else "counter" if is_integer else None
