"""What a save holds of the process itself: its random states, and the settings that change results."""

import contextlib
import importlib
import linecache
import random
import re
import sys
from collections.abc import Iterable
from typing import Any

import numpy
import torch
import xxhash
from torch.utils.hooks import RemovableHandle

from hpc_session.engine import frames
from hpc_session.engine.compat import rebuilding
from hpc_session.engine.saving.tensor_files import bytes_of

_FLAGS = ("cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32")
_TORCH, _NUMPY, _PYTHON, OF_THE_GPU = (
    f"{owner} random state" for owner in ("torch's", "NumPy's", "Python's", "the GPU's")
)
_IMPORT, _DOTTED = re.compile(r"\bimport\s.*"), re.compile(r"\w+\.[\w.]+")


def _with_precision() -> dict[str, Any]:
    """Since torch 2.9."""
    backends: Any = torch.backends
    found = {"all": backends, "matmul": backends.cuda.matmul, "cudnn": backends.cudnn}
    return (
        found | {"conv": backends.cudnn.conv, "rnn": backends.cudnn.rnn} if hasattr(backends, "fp32_precision") else {}
    )


def settings() -> dict[str, Any]:
    flags = {}
    for name in _FLAGS:
        with contextlib.suppress(RuntimeError):  # it was set through torch's newer names
            flags[name] = getattr(torch.backends.cudnn, name.partition(".")[2])
    with contextlib.suppress(RuntimeError):
        flags["matmul"] = torch.get_float32_matmul_precision()
    precisions = {name: backend.fp32_precision for name, backend in _with_precision().items()}
    cells = "".join(line for name in sorted(frames.user_files) for line in linecache.getlines(name))
    return {
        "path": [each for each in sys.path if isinstance(each, str)],
        "imports": [
            name for name in dict.fromkeys(_DOTTED.findall(" ".join(_IMPORT.findall(cells)))) if name in sys.modules
        ],
        "flags": flags,
        "precisions": precisions,
        "dtype": torch.get_default_dtype(),
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        "next_hook": RemovableHandle.next_id,
    }


def apply_settings(saved: dict[str, Any], only_imports: bool) -> None:
    sys.path += [
        each for each in saved["path"] if each not in sys.path and "-packages" not in each and "/lib/python" not in each
    ]
    RemovableHandle.next_id = max(
        RemovableHandle.next_id, saved["next_hook"]
    )  # or a new hook would replace a saved one
    if not only_imports:
        _apply_flags(saved)
    for name in saved["imports"]:
        importlib.import_module(name)


def _apply_flags(saved: dict[str, Any]) -> None:
    now = settings()
    for name, value in saved["flags"].items():
        if value != now["flags"].get(name):
            if name == "matmul":
                torch.set_float32_matmul_precision(value)
            else:
                setattr(torch.backends.cudnn, name.partition(".")[2], value)
    for name, backend in _with_precision().items():
        if saved["precisions"].get(name, backend.fp32_precision) != backend.fp32_precision:
            backend.fp32_precision = saved["precisions"][name]
    torch.set_default_dtype(saved["dtype"])
    if saved["deterministic"] != now["deterministic"]:
        torch.use_deterministic_algorithms(saved["deterministic"][0], warn_only=saved["deterministic"][1])


def random_states(device: torch.device) -> dict[str, Any]:
    """By the names that messages give them."""
    states = {_TORCH: torch.get_rng_state(), _NUMPY: numpy.random.get_state(), _PYTHON: random.getstate()}
    return states | (
        {OF_THE_GPU: (torch.cuda.get_rng_state(device), rebuilding.random_tracker())} if device.type == "cuda" else {}
    )


def set_random_states(states: dict[str, Any], device: torch.device, meshes: Iterable[Any] = ()) -> None:
    setters: dict[str, Any] = {_TORCH: torch.set_rng_state, _NUMPY: numpy.random.set_state, _PYTHON: random.setstate}
    for name in setters.keys() & states.keys():
        setters[name](states[name])
    if device.type == "cuda" and OF_THE_GPU in states:
        state, tracker = states[OF_THE_GPU]
        if tracker is not None and (mesh := next((each for each in meshes if each.device_type == "cuda"), None)):
            rebuilding.set_random_tracker(tracker, mesh)
        torch.cuda.set_rng_state(state, device)


def random_checksums(device: torch.device) -> dict[str, bytes]:
    states = random_states(device)
    _, words, position, *_ = states[_NUMPY]
    data = {
        _TORCH: bytes_of(states[_TORCH]),
        _NUMPY: words.tobytes() + bytes(position),
        _PYTHON: repr(hash(states[_PYTHON][1])).encode(),
    }
    data |= {OF_THE_GPU: bytes_of(states[OF_THE_GPU][0])} if OF_THE_GPU in states else {}
    return {name: xxhash.xxh3_64_digest(each) for name, each in data.items()}
