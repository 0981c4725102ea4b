"""How each object that a plain pickle would lose, or tie to one rank, is written down.

A recipe calls a *maker* by its name, and `makers.py` has those. So a pickle names no class or function of ours. The
names and their arguments are part of the format.
"""

import gc
import io
import linecache
import mmap
import os
import threading
import types
from dataclasses import dataclass
from importlib.util import MAGIC_NUMBER
from typing import Any

import cloudpickle
import numpy
import torch
import torch.distributed as dist
from msgspec.structs import astuple
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from hpc_session.engine import frames
from hpc_session.engine.compat import accelerate, groups, rebuilding, trainers, zero
from hpc_session.engine.saving.constructions import Constructions
from hpc_session.engine.saving.tensor_files import bytes_of
from hpc_session.engine.training.objects.variables import attributes_of
from hpc_session.protocol.save_format import GroupSpec, MeshSpec
from hpc_session.util.wording import name_world

Recipe = tuple[Any, ...]
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_OF_ONE_WORLD = ("rank", "num_replicas", "num_samples", "total_size")


@dataclass(frozen=True)
class Maker:
    name: str

    def __call__(self, *_: Any) -> Any:
        raise NotImplementedError  # pickle only checks that it is callable


def by(name: str, *arguments: Any) -> Recipe:
    return Maker(name), arguments


def filled(kind: type, setter: str, state: Any) -> Recipe:
    """The object exists before its state is read, so that the state may refer back to it."""
    return Maker("empty"), (kind,), state, None, None, Maker(setter)


class Recipes:
    def __init__(self, device: torch.device, constructions: Constructions) -> None:
        self._device, self._constructions = device, constructions
        self.groups: set[GroupSpec] = set()
        self.meshes: set[MeshSpec] = set()

    def of(self, value: Any, sharded: set[int]) -> Recipe | None:
        """None where pickle's own way is right. `sharded` has the ids of the modules whose sharding is written down."""
        kind = type(value)
        if issubclass(kind, torch.nn.Module):
            return self._module(value, sharded)
        if kind is torch.device:
            return by("device", "own" if value == self._device and value.type == "cuda" else str(value))
        if kind is torch.Generator:
            return by("generator", value.device, bytes(bytes_of(value.get_state())))
        if issubclass(kind, dist.ProcessGroup):
            return self._group(value)
        if issubclass(kind, DeviceMesh):
            return self._mesh(value)
        if issubclass(kind, torch.amp.GradScaler):
            return filled(kind, "set_attributes", rebuilding.scaler_attributes(value))
        if zero.is_zero(value):
            return by("zero", *zero.zero_arguments(value))
        if issubclass(kind, torch.optim.Optimizer):
            return filled(kind, "set_optimizer", rebuilding.optimizer_attributes(value))
        return _of_data(value) or _of_python(value) or _of_a_framework(value)

    def _module(self, module: Any, sharded: set[int]) -> Recipe | None:
        if zero.is_engine(module):
            return by("deepspeed", zero.engine_arguments(module))
        if isinstance(module, DistributedDataParallel):
            options, born_with = self._constructions.of_wrapper(module)
            recipe = by("ddp", type(module), module.module, module.process_group, bool(module.device_ids), options)
            state = rebuilding.added_to(module, born_with), rebuilding.comm_hooks(module)
            return *recipe, state, None, None, Maker("set_ddp")
        if rebuilding.wrapped_by(module):
            return by("compiled", *rebuilding.compile_options(module))
        if isinstance(module, FSDPModule) and id(module) not in sharded:
            raise TypeError("it holds a sharded model, whose call of fully_shard is not known")
        if rebuilding.has_wrapping(module):
            kind, attributes = rebuilding.module_without_wrapping(module)
            return filled(kind, "set_module", attributes)
        return None

    def _group(self, group: Any) -> Recipe:
        if group is dist.group.WORLD:
            return by("group", None)
        if size := groups.world_of(group):
            _require_one_rank(size)
            return by("group_of_one")
        spec = GroupSpec(group.group_name, tuple(dist.get_process_group_ranks(group)), str(dist.get_backend(group)))
        self.groups.add(spec)
        return by("group", astuple(spec))

    def _mesh(self, mesh: Any) -> Recipe:
        root = rebuilding.root_of(mesh)
        if groups.small_worlds and mesh.get_coordinate() and groups.world_of(mesh.get_group(0)):
            raise TypeError("it holds a device mesh from a cell that had a world of its own")
        self.meshes.add(spec := spec_of(root))
        return by("mesh", astuple(spec), None if mesh == root else tuple(mesh.mesh_dim_names))


def _require_one_rank(size: int) -> None:
    if size > 1:
        raise TypeError(f"it was made {name_world(size)}")


def spec_of(mesh: Any) -> MeshSpec:
    members = tuple(mesh.mesh.flatten().tolist())
    return MeshSpec(tuple(mesh.mesh.shape), tuple(mesh.mesh_dim_names or ()), members, mesh.device_type)


def _of_data(value: Any) -> Recipe | None:
    kind = type(value)
    if issubclass(kind, DistributedSampler) and kind.__init__ is DistributedSampler.__init__:
        if dist.is_initialized() and (value.rank, value.num_replicas) == (dist.get_rank(), dist.get_world_size()):
            attributes = {name: each for name, each in vars(value).items() if name not in _OF_ONE_WORLD}
            return by("sampler", kind, attributes)
    elif issubclass(kind, DataLoader) and (own := rebuilding.loader_attributes(value)):
        return filled(kind, "set_attributes", own)
    elif kind is numpy.memmap and isinstance(value.base, mmap.mmap) and value.filename and value.mode != "c":
        mode, order = "r" if value.mode == "r" else "r+", "C" if value.flags.c_contiguous else "F"
        return numpy.memmap, (os.fspath(value.filename), value.dtype, mode, value.offset, value.shape, order)
    return None


def _of_python(value: Any) -> Recipe | None:
    kind = type(value)
    if kind is types.CodeType:
        file = value.co_filename
        source = "".join(linecache.getlines(file)) if file in frames.user_files else ""
        fields = cloudpickle.Pickler.dispatch_table[kind](value)[1]
        return by("code", MAGIC_NUMBER, fields, file, value.co_qualname, value.co_firstlineno, source)
    if kind is types.FunctionType and rebuilding.is_compiled_function(value):
        return by("compiled", *rebuilding.compile_options(value))
    if kind is types.CellType:
        return *by("imported", "types", "CellType", True), gc.get_referents(value), None, None, Maker("set_cell")
    if kind in _LOCKS:
        return by("imported", "threading", _LOCKS[kind], True)
    if value is os.environ:
        return by("imported", "os", "environ", False)
    if issubclass(kind, io.TextIOWrapper | io.BufferedReader | io.BufferedWriter | io.FileIO):
        raise TypeError("it is a file, or holds one")
    return None


def _of_a_framework(value: Any) -> Recipe | None:
    kind = type(value)
    if issubclass(kind, type | types.FunctionType | types.MethodType | types.ModuleType):
        return None
    if construction := trainers.construction(value, attributes_of(value)):
        _require_one_rank(size := trainers.world_of(value) or 0)
        return filled(kind, "construct_alone" if size else "construct", construction)
    if fields := trainers.training_arguments(value):
        return by("called", kind, fields)
    if trainers.has_shared_state(value):
        return by("shared_state_alone" if accelerate.is_of_one_rank(value) else "shared_state", kind)
    return filled(kind, "set_attributes", dict(vars(value))) if trainers.refuses_needlessly(value) else None
