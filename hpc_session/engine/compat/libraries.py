"""Finds the C functions of the CUDA runtime and the NCCL that torch has loaded. They run without Python's lock."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch


@functools.cache
def of_torch() -> ctypes.CDLL:
    name = f"libtorch_{'hip' if torch.version.hip else 'cuda'}.so"
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / name))


@functools.cache
def function(name: str) -> Any:
    """torch loads its libraries privately, so only one that was preloaded is among the process's own symbols."""
    name = name.replace("cuda", "hip") if torch.version.hip else name
    return getattr(ctypes.CDLL(None), name, None) or getattr(of_torch(), name)
