"""Which of the notebook's settings reach the ranks. Pure.

A change to an environment variable is followed unless the node has a value of its own, as from --env, --setup or the
scheduler. To tell that without keeping secrets on disk, a session keeps digests of the values that it began with.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

from hpc_session.protocol import environment
from hpc_session.schedulers import job_variables
from hpc_session.util.devices import VISIBILITY_VARIABLES

# OpenMP binds the thread that loads it to one core, and every rank that is forked from it would inherit that core.
BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# What a node's ranks get, unless the user has set another value.
DEFAULTS = {
    "PYTHONHASHSEED": "0",  # a set has the same order on all nodes, and in an exported job
    "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",  # it keeps Python's lock, so a rank that waits in it can't be freed
}
_READ_AT_START = re.compile(
    r"(PY)?TORCH\w*|(CUDA|CUBLAS|CUDNN|NCCL|RCCL|GLOO|FI|UCX|HIP|HSA|G?OMP|MKL|OPENBLAS|NUMEXPR|NPY|MALLOC|LD)_\w+"
    r"|PYTHON(?!BREAKPOINT)\w+"
)

# Of those, the ones that a program can still set at its top under torchrun, and that a rank has acted on by then.
_READ_BY_NOW = re.compile(
    r"(PYTORCH|TORCHDYNAMO|NCCL|RCCL|GLOO|G?OMP|MKL|OPENBLAS|TORCH_(NCCL|CPP|DISTRIBUTED|DIST|COMPILE|SHOW))_\w+"
    r"|TORCH_(LOGS\w*|TRACE)|CUDA_(LAUNCH_BLOCKING|DEVICE_\w+|MODULE_LOADING)|(CUDA|HIP|ROCR)_VISIBLE_DEVICES"
)


def digest(value: str | None) -> str:
    return "" if value is None else hashlib.sha256(os.fsencode(value)).hexdigest()[:16]


def value_of(variable: environment.Variable) -> str | None:
    return None if variable.value is None else os.fsdecode(variable.value)


def is_the_sessions(name: str) -> bool:
    """Whether the session sets it for each rank."""
    return job_variables.is_misleading(name) or name in (*VISIBILITY_VARIABLES, *BINDINGS, "OMP_NUM_THREADS")


def is_read_at_start(name: str) -> bool:
    """Whether a rank has already acted on it."""
    return _READ_AT_START.fullmatch(name) is not None


def is_too_late_on_a_rank(name: str) -> bool:
    return _READ_BY_NOW.fullmatch(name) is not None


def is_nodes_own(name: str, variable: environment.Variable, node: Mapping[str, str]) -> bool:
    return is_the_sessions(name) or (name in node and digest(node[name]) != variable.at_launch)


def follow(node: Mapping[str, str], changes: Mapping[str, environment.Variable]) -> tuple[dict[str, str], list[str]]:
    """A node's environment with the notebook's changes, and the names that these were applied to."""
    applied = {name: value_of(each) for name, each in changes.items() if not is_nodes_own(name, each, node)}
    return {name: value for name, value in {**node, **applied}.items() if value is not None}, list(applied)


def autoreload_of(shell: Any) -> environment.Autoreload | None:
    magics = shell.magics_manager.registry.get("AutoreloadMagics") if shell else None
    if not (reloader := getattr(magics, "_reloader", None)) or not reloader.enabled:
        return None
    modules, skipped = sorted(reloader.modules), sorted(reloader.skip_modules)
    patches = hasattr(reloader, "deduper_reloader") and reloader.deduper_reloader.enabled and not reloader.autoload_obj
    return environment.Autoreload(
        bool(reloader.check_all), modules, skipped, bool(reloader.autoload_obj), bool(patches)
    )
