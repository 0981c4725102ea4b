"""What a save holds of the process itself: its random states, and the settings that change results."""

import contextlib
import importlib
import linecache
import random
import re
import sys
from typing import Any

import numpy
import torch
from torch.utils.hooks import RemovableHandle

from hpc_session.engine import frames

_FLAGS = ("cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32")
_IMPORT, _DOTTED = re.compile(r"\bimport\s.*"), re.compile(r"\w+\.[\w.]+")


def settings() -> dict[str, Any]:
    flags = {}
    for name in _FLAGS:
        with contextlib.suppress(RuntimeError):  # it was set through torch's newer names
            flags[name] = getattr(torch.backends.cudnn, name.partition(".")[2])
    with contextlib.suppress(RuntimeError):
        flags["matmul"] = torch.get_float32_matmul_precision()
    cells = "".join(line for name in sorted(frames.user_files) for line in linecache.getlines(name))
    return {
        "path": [each for each in sys.path if isinstance(each, str)],
        "imports": [
            name for name in dict.fromkeys(_DOTTED.findall(" ".join(_IMPORT.findall(cells)))) if name in sys.modules
        ],
        "flags": flags,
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
    torch.set_default_dtype(saved["dtype"])
    if saved["deterministic"] != now["deterministic"]:
        torch.use_deterministic_algorithms(saved["deterministic"][0], warn_only=saved["deterministic"][1])


def random_states(device: torch.device) -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": numpy.random.get_state(), "torch": torch.get_rng_state()}
    return states | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def set_random_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    numpy.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)
