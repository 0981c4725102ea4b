"""Copies state from one rank to the others, in place. Collective.

Nothing is written until every rank has room for all of it, so a copy that is refused has changed nothing.
"""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from hpc_session.engine.groups.group import Group
from hpc_session.engine.training.objects.state_tree import Path, State, is_empty, leaves, name_path, transform
from hpc_session.errors import HpcSessionError

_PART = 64 << 20  # bytes that are staged at once
_SMALL = 16  # elements; such a tensor on the CPU, like Adam's count of steps, needs no broadcast of its own


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]  # a fused optimizer needs its state laid out as the weights are
    on_gpu: bool
    content: Any = None


class CopyRefused(HpcSessionError):
    """Raised on every rank, with the same words."""


def copy(states: dict[str, State], source: int, group: Group) -> None:
    is_source, outlines, trees, problem = group.spec.rank == source, {}, {}, ""
    box: list[Any] = [None]
    if is_source:
        try:
            box = [_pack({name: transform(state.tree, _slot) for name, state in states.items()})]
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            problem = f"it can't be pickled ({error})"
    dist.broadcast_object_list(box, source)
    try:
        outlines = _unpack(box[0], group.device) if box[0] else {}
        trees = {
            name: _prepare(name, outline, states[name], group.device, is_source) for name, outline in outlines.items()
        }
        _try_staging(trees, group.device)
    except torch.OutOfMemoryError:
        problem = "there is not enough GPU memory"
    except Exception as error:  # the others must hear of it
        problem = str(error)
    _agree(problem, group)
    with torch.no_grad():
        for name, tree in trees.items():
            for slot, tensor in zip(leaves(outlines[name]).values(), leaves(tree).values(), strict=True):
                if isinstance(slot, _Slot):
                    _fill(tensor.detach(), slot, source, group)
            if not is_source and (write := states[name].write):
                write(tree)


def _slot(_: Path, leaf: Any) -> Any:
    if not _is_dense(leaf):
        return leaf
    is_small = leaf.numel() <= _SMALL and leaf.device.type == "cpu"
    strides = torch.empty_like(leaf, device="meta").stride()
    return _Slot(
        tuple(leaf.shape), leaf.dtype, strides, leaf.is_cuda, leaf.detach().resolve_conj().clone() if is_small else None
    )


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not (leaf.is_quantized or leaf.is_meta)


def _pack(outlines: dict[str, Any]) -> bytes:
    torch.save(outlines, buffer := io.BytesIO(), pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def _unpack(data: bytes, device: torch.device) -> dict[str, Any]:
    def place(storage: Any, location: str) -> Any:
        return storage.cuda(device.index) if location.startswith("cuda") else storage

    return dict(torch.load(io.BytesIO(data), map_location=place, weights_only=False))


def _prepare(name: str, outline: Any, state: State, device: torch.device, is_source: bool) -> Any:
    """The source's tree, with this rank's own tensors wherever they fit."""
    own = leaves(state.tree)
    if not state.write and (odd := own.keys() ^ leaves(outline).keys()):
        raise ValueError(f"{name} is built differently: only one of the two ranks has {min(map(name_path, odd))}")

    def tensor_for(path: Path, slot: Any) -> Any:
        if isinstance(slot, _Slot) and (is_source or _fits(own.get(path), slot)):
            return own[path]
        if not (state.write or is_empty(slot)):
            raise ValueError(f"{name} is built differently, or has a tensor that is not dense, at {name_path(path)}")
        if isinstance(slot, _Slot):
            return torch.empty_strided(
                slot.shape, slot.strides, dtype=slot.dtype, device=device if slot.on_gpu else "cpu"
            )
        return slot

    return transform(outline, tensor_for)


def _fits(tensor: Any, slot: _Slot) -> bool:
    """Not an expanded one, whose elements share their memory."""
    if not _is_dense(tensor) or (tuple(tensor.shape), tensor.dtype) != (slot.shape, slot.dtype):
        return False
    return all(stride or size < 2 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _try_staging(trees: dict[str, Any], device: torch.device) -> None:
    """Takes the most memory that `_fill` will, which then stays in torch's cache."""
    tensors = [leaf for leaf in leaves(trees).values() if _is_dense(leaf)]
    needs = [min(each.nbytes, _PART) for each in tensors if each.device != device and each.numel() > _SMALL]
    needs += [each.nbytes for each in tensors if each.device == device and not each.is_contiguous()]
    torch.empty(max(needs, default=0), dtype=torch.uint8, device=device)


def _agree(problem: str, group: Group) -> None:
    size = group.spec.world_size
    if first := group.reduce((size - group.spec.rank) * bool(problem), 0, dist.ReduceOp.MAX)[0]:
        box = [problem]
        dist.broadcast_object_list(box, size - first)
        raise CopyRefused(f"on rank {size - first}, {box[0]}")


def _fill(tensor: Any, slot: _Slot, source: int, group: Group) -> None:
    """Takes no GPU memory for a contiguous tensor on the GPU."""
    dense = slot.content
    if dense is None:
        dense = tensor.resolve_conj().resolve_neg().contiguous()
        for part in dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).split(_PART) if dense.numel() else ():
            staged = part.to(group.device)
            group.finish(dist.broadcast(staged, source, async_op=True))
            part.copy_(staged)
    if group.spec.rank != source:
        tensor.copy_(dense)
