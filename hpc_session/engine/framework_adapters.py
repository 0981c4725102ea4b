"""Adapters that make frameworks use the session's ranks. Each is applied when the user imports its framework."""

import functools
import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch.distributed as dist

from hpc_session.engine import faults, launchers, patches, switches
from hpc_session.engine.compat import accelerate, lightning
from hpc_session.values import spawning

Adapter = Callable[[Any], None]


class _AfterImport:
    """A finder that lets the usual ones do the work, then adapts the module."""

    def __init__(self, adapters: dict[str, Adapter]) -> None:
        self.adapters = adapters

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (adapter := self.adapters.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.adapters[name] = adapter

        def execute(original: Any, module: ModuleType) -> None:
            original(module)
            _adapt(name, adapter, module)

        if spec and spec.loader:
            patches.wrap(spec.loader, "exec_module", execute)
        return spec


def _adapt(name: str, adapter: Adapter, module: ModuleType) -> None:
    with faults.guard(f"adapter for {name.partition('.')[0]}", lightning.UNADAPTED):
        adapter(module)


def after_import(adapters: dict[str, Adapter]) -> None:
    """Applies each to its module, once that has been imported."""
    for name in adapters.keys() & sys.modules.keys():
        _adapt(name, adapters[name], sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(adapters))


def adapt_frameworks(on_all_ranks: Callable[[], bool] = lambda: True) -> None:
    """For a script under torchrun: Lightning and Accelerate then use all ranks, as they do in a session.

    Call it after `init_process_group`, and before importing them.
    """
    faults.connect(lambda message: print(getattr(message, "text", message), file=sys.stderr))
    install(on_all_ranks, lambda: None if on_all_ranks() else 1, {})


def install(is_whole: Callable[[], bool], world: accelerate.World, more: dict[str, Adapter]) -> None:
    """`is_whole`: whether all ranks of its world run the cell."""
    on_cpu = dist.get_backend() == "gloo"
    switches.install("launchers", lambda: launchers.adapt_torch(is_whole))
    spawning.install()
    if on_cpu:  # otherwise each rank silently trains a copy of its own
        os.environ["ACCELERATE_USE_CPU"] = "true"
    adapters = accelerate.AccelerateAdapter(world, on_cpu).adapters() | lightning.adapters(on_cpu, is_whole, world)
    adapters["accelerate.launchers"] = functools.partial(launchers.adapt_accelerate, is_whole)
    after_import(more)
    after_import(adapters)
    if sys.version_info >= (3, 14) and sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)  # only forked workers know classes from cells
