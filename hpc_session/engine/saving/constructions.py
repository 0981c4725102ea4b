"""Remembers how models were wrapped in DDP and sharded by FSDP2, so that a restore can do the same."""

import inspect
import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch.distributed.fsdp
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from hpc_session.engine import patches
from hpc_session.engine.training.objects import object_registry

_OF_ONE_RANK = ("self", "module", "device_ids", "output_device", "process_group", "device_mesh", "init_sync")


@dataclass
class _Sharding:
    order: int
    modules: list[weakref.ref[Any]]
    options: dict[str, Any]


class Constructions:
    def __init__(self) -> None:
        self._wrappers = WeakIdKeyDictionary()  # each one's options, and the attributes that it was made with
        self._shardings = WeakIdKeyDictionary()  # by the first of their modules
        self._layouts = WeakIdKeyDictionary()  # of each module's own parameters, before FSDP2
        self._replicated = WeakIdKeyDictionary()  # parameters. Lightning drops its wrapper, and they stay equal
        self._order = itertools.count()

    def watch(self) -> None:
        patches.wrap(DistributedDataParallel, "__init__", self._wrap)
        patches.wrap(torch.distributed.fsdp, "fully_shard", self._shard)

    def _wrap(self, original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        before = set(vars(wrapper))
        original(wrapper, *args, **kwargs)
        given = inspect.signature(original).bind(wrapper, *args, **kwargs).arguments
        options = {name: value for name, value in given.items() if name not in _OF_ONE_RANK}
        self._wrappers[wrapper] = options, set(vars(wrapper)) - before
        if object_registry.is_on_all_ranks(wrapper):
            ignored = wrapper.parameters_to_ignore
            self._replicated.update((p, True) for name, p in wrapper.module.named_parameters() if name not in ignored)

    def _shard(self, original: Any, module: Any, *args: Any, **options: Any) -> Any:
        modules = module if isinstance(module, list) else [module]
        for part in (part for each in modules for part in each.modules() if part not in self._layouts):
            own = part.named_parameters(recurse=False)
            self._layouts[part] = {name: (p.device_mesh, p.placements) for name, p in own if isinstance(p, DTensor)}
        result = original(module, *args, **options)
        self._shardings[modules[0]] = _Sharding(next(self._order), list(map(weakref.ref, modules)), options)
        return result

    def is_replicated(self, parameter: Any) -> bool:
        return parameter in self._replicated

    def of_wrapper(self, wrapper: Any) -> tuple[dict[str, Any], set[str]]:
        """A copy of a wrapper was made by no call."""
        guessed = {
            name: getattr(wrapper, name)
            for name in ("find_unused_parameters", "gradient_as_bucket_view", "static_graph")
        }
        found: tuple[dict[str, Any], set[str]] = self._wrappers.get(wrapper) or (guessed, set(vars(wrapper)))
        return found

    def shardings(self, model: Any) -> list[tuple[list[Any], dict[str, Any]]]:
        """The calls of `fully_shard` within it, in their order."""
        calls = sorted(
            (self._shardings[part] for part in model.modules() if part in self._shardings), key=lambda call: call.order
        )
        return [([module() for module in call.modules], call.options) for call in calls]

    def sharded_parameters(self, model: Any) -> list[tuple[Any, Any]]:
        """Those that FSDP2 has sharded, each with the mesh and placements that it had before, if any."""
        return [
            (parameter, self._layouts[part].get(name))
            for part in model.modules()
            if part in self._layouts
            for name, parameter in part.named_parameters(recurse=False)
            if isinstance(parameter, DTensor)
        ]
