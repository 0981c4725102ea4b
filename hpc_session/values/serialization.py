"""Variables as bytes, for `push` and `pull`. It uses torch only where the values already have."""

import contextlib
import importlib
import io
import marshal
import mmap
import pickle
import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.util import MAGIC_NUMBER
from types import CodeType, FunctionType, MethodType, NoneType
from typing import Any

import cloudpickle

from hpc_session.errors import HpcSessionError, nearest
from hpc_session.util.units import format_bytes
from hpc_session.util.wording import some
from hpc_session.values import functions

LIMIT = 8 << 30
CHUNK = 8 << 20
_ALIGNMENT = 64
_SHARDED = {"DTensor", "FSDPModule"}
_BEYOND_GATHERING = {"ShardedTensor", "FullyShardedDataParallel"}
_MOST_TRIED, _NOT_WORTH_NAMING = 200, NoneType | bool | FunctionType | MethodType
Gather = Callable[[Any], Any]  # pickle's recipe for a sharded value, or None
SizeCheck = Callable[[int], None]  # gets the bytes so far, and may raise


@dataclass
class Serialized:
    parts: list[memoryview]  # the pickle, then each array's memory, uncopied

    @property
    def sizes(self) -> list[int]:
        return [part.nbytes for part in self.parts]

    def chunks(self) -> Iterator[bytes]:
        pending = bytearray()
        for part in self.parts:
            for start in range(0, part.nbytes, CHUNK):
                pending += part[start : start + CHUNK]
                if len(pending) >= CHUNK:
                    yield bytes(pending)
                    pending.clear()
            pending += bytes(-part.nbytes % _ALIGNMENT)
        if pending:
            yield bytes(pending)


def total(sizes: Iterable[int]) -> int:
    return sum(size + -size % _ALIGNMENT for size in sizes)


def same(value: Any) -> Any:
    return value


def empty(kind: type) -> Any:
    return object.__new__(kind)


def _tensor(data: Any, dtype: str, shape: tuple[int, ...], order: list[int], parameter: bool, has_grad: bool) -> Any:
    """`order` lists its dimensions as they lie in memory."""
    torch = importlib.import_module("torch")
    tensor = torch.empty_permuted(shape, order, dtype=getattr(torch, dtype), device="cpu")
    memoryview(tensor.permute(order).reshape(-1).view(torch.uint8).numpy())[:] = memoryview(data).cast("B")
    return torch.nn.Parameter(tensor, has_grad) if parameter else tensor.requires_grad_(has_grad)


def _attributes(tensor: Any) -> dict[str, Any]:
    """Without those that can't be pickled, such as a handle that a library has left there."""
    kept = {}
    for name, value in vars(tensor).items():
        try:
            if not isinstance(value, sys.modules["torch"].Tensor):
                cloudpickle.dumps(value)
            kept[name] = value
        except Exception as error:
            print(f"A tensor's attribute {name} was left out: {error}.", file=sys.stderr)
    return kept


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _code(magic: bytes, python: str, data: bytes) -> CodeType:
    """Another Python's bytecode would crash this one."""
    if magic != MAGIC_NUMBER:
        raise ValueError(
            f"they hold code that was compiled by Python {python}, and this is {platform.python_version()}. Define "
            "such functions and classes in a cell on this side, or in a module"
        )
    code: CodeType = marshal.loads(data)
    return code


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    check_size: SizeCheck
    gather: Gather | None
    definitions: list[Any]
    _tensors = 0  # bytes

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return _code, (MAGIC_NUMBER, platform.python_version(), marshal.dumps(value))
        if functions.is_of_a_cell(value):
            self.definitions.append(value)
        if isinstance(value, FunctionType) and value.__globals__ is functions.namespace():
            reduced = super().reducer_override(value)
            return reduced if reduced is NotImplemented else functions.rebind(reduced)
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(value, torch.Tensor | torch.nn.Module):
            return super().reducer_override(value)
        if self.gather and (whole := self.gather(value)):
            return whole
        _refuse_shards(value)
        if isinstance(value, torch.nn.parallel.DistributedDataParallel):
            return same, (value.module,)
        if isinstance(value, torch.nn.Module) or value.is_meta:
            return NotImplemented
        self._tensors += value.numel() * value.element_size()
        self.check_size(self._tensors)  # before it is copied from its GPU
        is_parameter = type(value).__reduce_ex__ is torch.nn.Parameter.__reduce_ex__  # which drops a subclass too
        if (
            not (is_parameter or type(value) is torch.Tensor)
            or value.layout != torch.strided
            or value.is_quantized
            or value.is_nested
        ):
            return NotImplemented if value.is_cpu else (same, (value.detach().cpu(),))
        order = list(range(value.dim()))
        order = order if value.is_contiguous() else sorted(order, key=lambda dim: -(value.stride(dim) or LIMIT))
        flat = value.detach().cpu().resolve_conj().resolve_neg().permute(order).contiguous().reshape(-1)
        data = pickle.PickleBuffer(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy())
        dtype, has_grad = str(value.dtype).removeprefix("torch."), value.requires_grad and value.is_leaf
        arguments = data, dtype, tuple(value.shape), order, is_parameter, has_grad
        return _tensor, arguments, _attributes(value) or None, None, None, _set_attributes


def _refuse_shards(value: Any) -> None:
    kinds = {kind.__name__ for kind in type(value).__mro__}
    if kinds & _SHARDED:
        raise TypeError("it is sharded over the ranks. `%hpc_ddp pull NAME --gather` brings it whole")
    if kinds & _BEYOND_GATHERING:
        raise TypeError(
            "it is sharded over the ranks, by the older FSDP. On all ranks, run state = get_model_state_dict(model, "
            "options=StateDictOptions(full_state_dict=True)), and pull that"
        )
    if "ds_id" in vars(value):  # it would arrive empty
        raise TypeError("it is sharded over the ranks, by ZeRO stage 3. Save it with the engine's save_16bit_model")


def _dump(value: Any, check_size: SizeCheck, gather: Gather | None) -> Serialized:
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(file, protocol=5, buffer_callback=buffers.append)
    pickler.check_size, pickler.gather, pickler.definitions = check_size, gather, []
    pickler.dump(value)
    pickler.dump(list(pickler.definitions))
    packed = Serialized([file.getbuffer(), *(buffer.raw() for buffer in buffers)])
    check_size(total(packed.sizes))
    return packed


def look_up(names: Iterable[str], namespace: Mapping[str, Any], where: str) -> dict[str, Any]:
    for name in names:
        if name not in namespace:
            raise HpcSessionError(f"There is no variable {name} {where}.{nearest(name, namespace)}", "no_variable")
    return {name: namespace[name] for name in names}


def _without_data(value: Any) -> Any:
    """A recipe that spares a trial the copy of a tensor."""
    _refuse_shards(value)
    return (int, ()) if isinstance(value, sys.modules["torch"].Tensor) else None


def _copyable_parts(name: str, value: Any) -> list[str]:
    """Models first, and plain settings last."""
    inside = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    inside = inside | dict(value.named_children()) if hasattr(value, "named_children") else inside
    found = {}
    for key, part in list(inside.items())[:_MOST_TRIED]:
        if isinstance(key, str) and key.isidentifier() and key[0] != "_" and not isinstance(part, _NOT_WORTH_NAMING):
            with contextlib.suppress(Exception):  # then it is not one of them
                _dump(part, lambda _: None, _without_data)
                found[f"{name}.{key}"] = not hasattr(part, "parameters"), isinstance(part, int | float | str)
    return sorted(found, key=found.__getitem__)


def pack(
    values: dict[str, Any],
    check_size: SizeCheck = lambda _: None,
    gather: Gather | None = None,
    names_parts: bool = False,
) -> Serialized:
    """Together, so that an optimizer still refers to its model's parameters. `names_parts`: in an error."""
    try:
        packed = _dump(values, check_size, gather)
    except Exception as together:
        for name, value in values.items():
            try:
                _dump(value, check_size, gather)
            except Exception as error:
                parts = _copyable_parts(name, value) if names_parts else []
                remedy = f" These parts of it can be pulled: {some(parts, 16)}." if parts else ""
                text = f"Cannot copy {name}: {error}. Nothing was copied.{remedy}"
                raise HpcSessionError(text, "cannot_copy") from None
        raise HpcSessionError(
            f"Cannot copy {', '.join(values)}: {together}. Nothing was copied.", "cannot_copy"
        ) from None
    if total(packed.sizes) > LIMIT:
        raise HpcSessionError(
            f"{', '.join(values)}: {format_bytes(total(packed.sizes))} is over the limit of {format_bytes(LIMIT)}. "
            "Save it to a file that both sides can read, as with torch.save, and load it there.",
            "limit",
        )
    return packed


def read(path: str, sizes: list[int]) -> bytearray:
    data = bytearray(total(sizes))
    with open(path, "rb") as file:
        if file.readinto(data) != len(data):
            raise HpcSessionError(f"{path} is incomplete. Is its disk full? Nothing was copied.", "file")
    return data


def map_file(path: str) -> mmap.mmap:
    """For a file on this host: its ranks share the pages, where reading would give each a copy more."""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def unpack(data: bytearray | mmap.mmap, sizes: list[int]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values, and what their functions need: see `functions.supply`."""
    parts, start = [], 0
    for size in sizes:
        parts.append(memoryview(data)[start : start + size])
        start += total([size])
    try:
        with functions.arriving() as needs:
            unpickler = pickle.Unpickler(io.BytesIO(parts[0]), buffers=parts[1:])
            values = unpickler.load()
            functions.offer({each.__qualname__: each for each in unpickler.load()})  # torch.save looks them up by name
    except Exception as error:
        raise HpcSessionError(
            f"The values cannot be rebuilt where they arrived ({type(error).__name__}: {error}). Both sides need "
            "the same Python and packages. Nothing was assigned.",
            "cannot_copy",
        ) from None
    return values, needs
