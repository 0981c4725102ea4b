"""Checksums of exact bits, for any dtype and layout. A tensor's is computed on its own device, a part at a time."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from hpc_session.engine.training.objects.state_tree import leaves

T = TypeVar("T")
_PART = 1 << 20  # elements; a part takes temporaries of 24 bytes for each
_INTEGERS = {1: torch.uint8, 2: torch.int16}


def of_text(text: str | bytes) -> int:
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())


def of_tree(tree: Any) -> int:
    """Objects of other kinds count only by their class, since their text may hold an address."""

    def describe(leaf: Any) -> object:
        if isinstance(leaf, torch.Tensor):
            return of_tensor(leaf)
        return leaf if isinstance(leaf, int | float | str | None) else type(leaf).__name__

    return of_text(repr(sorted(repr((path, describe(leaf))) for path, leaf in leaves(tree).items())))


def of_tensor(tensor: Any) -> int:
    """The same on a GPU and on the CPU."""
    return of_text(repr((tuple(tensor.shape), tensor.dtype, _measure(_weighted_sums, tensor))))


def _measure(of_whole: Callable[[Any], T], tensor: Any) -> T:
    """On the CPU if the GPU is full."""
    try:
        return of_whole(tensor.detach())
    except torch.OutOfMemoryError:
        return of_whole(tensor.detach().cpu())


def _weighted_sums(tensor: Any) -> list[int]:
    if tensor.is_meta or not tensor.numel():
        return []
    dense = tensor.int_repr() if tensor.is_quantized else tensor.to_dense().resolve_conj().resolve_neg()
    flat = dense.contiguous().view(-1).as_strided((dense.numel(),), (1,))  # a lone element may have any stride
    bits = flat.view(_INTEGERS.get(flat.element_size(), torch.int32))
    # Without a weight for each position, values that have only changed places would look the same.
    weights = _weights(min(_PART, 1 << len(bits).bit_length())).to(bits.device)
    return list(torch.stack([(part * weights[: len(part)]).sum() for part in bits.split(_PART)]).tolist())


@functools.cache
def _weights(count: int) -> Any:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 62, (count,), generator=generator, device="cpu").bitwise_or_(1)


def count_non_finite(tensors: list[Any]) -> int:
    return sum(_measure(_count_non_finite, tensor) for tensor in tensors if tensor.element_size() > 1)


def _count_non_finite(tensor: Any) -> int:
    if tensor.sum().isfinite():  # NaN and infinity survive a sum, so most tensors need no closer look
        return 0
    return sum(int((~part.isfinite()).sum()) for part in tensor.reshape(-1).split(_PART))
