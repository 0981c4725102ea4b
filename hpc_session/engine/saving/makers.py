"""Makes the objects that `recipes.py` has written down: for this rank and this world, or for one process on the CPU."""

import importlib
import inspect
import linecache
import math
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import MAGIC_NUMBER
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from hpc_session.engine import frames
from hpc_session.engine.compat import groups, rebuilding, trainers
from hpc_session.engine.saving import object_states, recipes
from hpc_session.engine.saving.tensor_files import TensorReader, copy_bytes
from hpc_session.protocol.save_format import Contents, GroupSpec, MeshSpec, SavedVariable, StoredTensor

_CPU = torch.device("cpu")


class World:
    """The ranks that a save is restored on."""

    def __init__(
        self, device: torch.device, rank: int, size: int, is_offline: bool = False, has_graphs: bool = False
    ) -> None:
        self.has_graphs = has_graphs  # CUDA graphs, which go on using the memory that they were captured with
        self.device, self.rank, self.size, self.is_offline = device, rank, size, is_offline
        self.alone: Callable[[], AbstractContextManager[None]] = nullcontext  # puts this rank in a world of one
        self.groups: dict[GroupSpec, Any] = {}
        self.meshes: dict[MeshSpec, Any] = {}

    def connect(self, contents: Contents, saved_size: int, existing: Sequence[Any]) -> None:
        """Makes the groups and meshes, in one order on all ranks. An `existing` mesh of the same kind is used again."""
        everyone = tuple(range(saved_size))
        for group in contents.groups:
            if group not in self.groups and (saved_size == self.size or group.members == everyone):
                members = list(group.members if saved_size == self.size else range(self.size))
                self.groups[group] = dist.new_group(
                    members, backend=group.backend if self.device.type == "cuda" else "gloo"
                )
        for mesh in contents.meshes:
            first, remainder = divmod(self.size, math.prod(mesh.shape[1:]))
            if saved_size == self.size:
                spec = MeshSpec(mesh.shape, mesh.names, mesh.members, mesh.device)
            elif mesh.members == everyone and first and not remainder:  # the outer dimension is the data-parallel one
                spec = MeshSpec((first, *mesh.shape[1:]), mesh.names, tuple(range(self.size)), mesh.device)
            else:
                continue
            device = spec.device if self.device.type == "cuda" else "cpu"
            alike = [
                each
                for each in (*self.meshes.values(), *existing)
                if recipes.spec_of(each) == MeshSpec(spec.shape, spec.names, spec.members, device)
            ]
            grid = torch.tensor(spec.members, device="cpu").view(spec.shape)
            self.meshes[mesh] = alike[0] if alike else DeviceMesh(device, grid, mesh_dim_names=spec.names or None)


class TensorSource:
    """One variable's named tensors, with the shards of all ranks."""

    def __init__(self, reader: TensorReader, own: SavedVariable, others: Sequence[SavedVariable], world: World) -> None:
        self.reader, self._own, self._world = reader, own, world
        self._shards: dict[str, dict[tuple[Any, ...], StoredTensor]] = {}
        for variable in (own, *others) if own.shards else ():
            for name, shard in variable.shards.items():
                self._shards.setdefault(name, {}).setdefault((shard.offset, shard.shape), shard)
        self.tensors = {name: next(iter(found.values())) for name, found in self._shards.items()} | own.tensors

    def fill_shard(self, name: str, target: Any, offset: tuple[int, ...]) -> None:
        self.reader.fill(target, offset, self._shards[name].values() if name in self._shards else [self.tensors[name]])

    def fill(self, name: str, target: Any) -> None:
        if isinstance(target, DTensor):
            return self.fill_shard(name, object_states.local(target), rebuilding.offset_of(target))
        self.fill_shard(name, target, (0,) * target.dim())

    def new(self, name: str, on_gpu: bool) -> Any:
        stored = self.tensors[name]
        shape, device = stored.shape if stored.whole is None else stored.whole, self._world.device if on_gpu else _CPU
        self.fill(name, tensor := torch.empty(shape, dtype=getattr(torch, stored.dtype), device=device))
        return tensor


class Makers:
    """Each public method is one."""

    def __init__(self, world: World, source: TensorSource) -> None:
        self._world, self._source = world, source

    def empty(self, kind: type) -> Any:
        return object.__new__(kind)

    def set_attributes(self, value: Any, attributes: dict[str, Any]) -> None:
        vars(value).update(attributes)

    def called(self, function: Any, keywords: dict[str, Any]) -> Any:
        return function(**keywords)

    def imported(self, module: str, name: str, calls: bool) -> Any:
        found = getattr(importlib.import_module(module), name)
        return found() if calls else found

    def set_cell(self, cell: types.CellType, contents: list[Any]) -> None:
        if contents:
            cell.cell_contents = contents[0]

    def code(self, magic: bytes, fields: tuple[Any, ...], file: str, name: str, line: int, source: str) -> Any:
        """Another Python's bytecode would crash this one, so a cell's code is then compiled again."""
        if source:
            while file in frames.user_files and "".join(linecache.getlines(file)) != source:
                file = f"<saved {file[1:]}" if file.startswith("<") else f"<saved {file}>"
            frames.register(file, source)
        if magic == MAGIC_NUMBER:
            return types.CodeType(*fields).replace(co_filename=file)
        from IPython.core.inputtransformer2 import TransformerManager

        compiled = compile(TransformerManager().transform_cell(source), file, "exec", dont_inherit=True)
        if (
            len(
                found := [each for each in _nested(compiled) if (each.co_qualname, each.co_firstlineno) == (name, line)]
            )
            != 1
        ):
            raise ValueError(f"it holds code that another version of Python has compiled ({name})")
        return found[0]

    # Tensors

    def device(self, name: str) -> torch.device:
        is_missing = name.startswith("cuda") and self._world.device.type != "cuda"
        return self._world.device if name == "own" or is_missing else torch.device(name)

    def generator(self, device: torch.device, state: bytes) -> Any:
        return torch.Generator(device).set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))

    def tensor(
        self,
        kind: Any,
        data: str | bytes,
        dtype: str,
        shape: tuple[int, ...],
        order: list[int],
        on_gpu: bool,
        requires_grad: bool,
    ) -> Any:
        """`data` is its key, or its bytes. `order` lists its dimensions as they lie in memory."""
        tensor = torch.empty_permuted(
            shape, order, dtype=getattr(torch, dtype), device=self._world.device if on_gpu else _CPU
        )
        if isinstance(data, bytes):
            copy_bytes(data, tensor)
        else:
            self._source.reader.fill(tensor, (0,) * len(shape), [StoredTensor(data, dtype, shape)])
        return (
            tensor.requires_grad_(requires_grad)
            if kind is torch.Tensor
            else rebuilding.as_subclass(kind, tensor, requires_grad)
        )

    def view(self, base: Any, shape: tuple[int, ...], strides: tuple[int, ...], start: int) -> Any:
        return base.detach().view(-1).as_strided(shape, strides, base.storage_offset() + start)

    def set_tensor(self, tensor: Any, state: tuple[dict[str, Any], list[list[Any]]]) -> None:
        vars(tensor).update(state[0])
        for register, hooks in zip(
            (tensor.register_hook, tensor.register_post_accumulate_grad_hook), state[1], strict=False
        ):
            for hook in hooks:
                register(hook)

    def sharded(
        self, name: str, mesh: Any, placements: tuple[Any, ...], is_parameter: bool, requires_grad: bool
    ) -> Any:
        stored = self._source.tensors[name]
        if self._world.is_offline:
            tensor = self._source.new(name, on_gpu=False)
        else:
            tensor = torch.distributed.tensor.empty(
                stored.whole, dtype=getattr(torch, stored.dtype), device_mesh=mesh, placements=placements
            )
            self._source.fill(name, tensor)
        return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)

    def unsharded(self, shape: tuple[int, ...], dtype: str, requires_grad: bool, layout: Any) -> Any:
        """A parameter as FSDP2 found it, without its data."""
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        if layout and not self._world.is_offline:
            tensor = torch.distributed.tensor.distribute_tensor(tensor, *layout)
        return torch.nn.Parameter(tensor, requires_grad)

    # Groups

    def group(self, fields: tuple[Any, ...] | None) -> Any:
        if self._world.is_offline:
            return None
        if fields and GroupSpec(*fields) not in self._world.groups:
            raise ValueError("it holds a subgroup, which this number of ranks doesn't have")
        return self._world.groups[GroupSpec(*fields)] if fields else dist.group.WORLD

    def group_of_one(self) -> Any:
        with self._world.alone():
            return None if self._world.is_offline else dist.group.WORLD

    def mesh(self, fields: tuple[Any, ...], names: tuple[str, ...] | None) -> Any:
        if self._world.is_offline:
            return None
        if (root := self._world.meshes.get(spec := MeshSpec(*fields))) is None:
            raise ValueError(f"it needs a mesh like {spec.shape}, which {self._world.size} ranks can't form")
        return root[names] if names else root

    def sampler(self, kind: type, attributes: dict[str, Any]) -> Any:
        sampler = self.empty(kind)
        DistributedSampler.__init__(
            sampler, attributes["dataset"], self._world.size, self._world.rank, drop_last=attributes["drop_last"]
        )
        vars(sampler).update(attributes)
        return sampler

    # Models and optimizers

    def set_module(self, module: Any, attributes: dict[str, Any]) -> None:
        rebuilding.set_module_state(module, attributes, compiles=not self._world.is_offline)

    def compiled(self, original: Any, options: dict[str, Any]) -> Any:
        return original if self._world.is_offline else torch.compile(original, **options)

    def ddp(self, kind: type, module: Any, group: Any, has_device_ids: bool, options: dict[str, Any]) -> Any:
        if self._world.is_offline:
            return module
        if "init_sync" in inspect.signature(DistributedDataParallel.__init__).parameters:  # each rank keeps its buffers
            options = options | {"init_sync": False}
        device_ids = [self._world.device.index] if has_device_ids and self._world.device.type == "cuda" else None
        wrapper = self.empty(kind)
        with self._world.alone() if groups.world_of(group) else nullcontext():
            DistributedDataParallel.__init__(wrapper, module, device_ids, process_group=group, **options)
        return wrapper

    def set_ddp(self, wrapper: Any, state: tuple[dict[str, Any], list[tuple[Any, Any]]]) -> None:
        if not self._world.is_offline:
            vars(wrapper).update(state[0])
            for hook, hook_state in state[1]:
                wrapper.register_comm_hook(hook_state, hook)

    def set_optimizer(self, optimizer: Any, attributes: dict[str, Any]) -> None:
        optimizer.__setstate__(attributes)

    def zero(self, kind: Any, groups: list[Any], inner: Any, options: dict[str, Any], defaults: dict[str, Any]) -> Any:
        return inner(groups, **defaults) if self._world.is_offline else kind(groups, inner, **options, **defaults)

    # Frameworks

    def deepspeed(self, arguments: dict[str, Any]) -> Any:
        self._require_ranks()
        return importlib.import_module("deepspeed").initialize(**arguments)[0]

    def construct(self, value: Any, construction: tuple[Any, dict[str, Any], dict[str, Any]]) -> None:
        self._require_ranks()
        kind, arguments, attributes = construction
        vars(value).update(attributes)  # a subclass may have set some before, and the others after
        kind.__init__(value, **arguments)
        vars(value).update(attributes)

    def construct_alone(self, value: Any, construction: tuple[Any, dict[str, Any], dict[str, Any]]) -> None:
        with self._world.alone():
            self.construct(value, construction)

    def shared_state_alone(self, kind: type) -> Any:
        with self._world.alone():
            return self.shared_state(kind)

    def shared_state(self, kind: type) -> Any:
        return trainers.with_shared_state(kind)

    def _require_ranks(self) -> None:
        if self._world.is_offline:
            raise ValueError("it needs ranks")


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
