"""Cuts a sequence into the ranks' parts, and joins those again. It imports no library that the values haven't."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from hpc_session.errors import HpcSessionError
from hpc_session.util.wording import name_ranks

_KINDS = "a list, a tuple, an array, a tensor or a data frame"


def _is(value: Any, module: str, *names: str) -> bool:
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in names))


def is_table(value: Any) -> bool:
    return _is(value, "pandas", "DataFrame") or _is(value, "polars", "DataFrame")


def _is_array(value: Any) -> bool:
    return (_is(value, "numpy", "ndarray") or _is(value, "torch", "Tensor")) and value.ndim > 0


def _is_plain(value: Any) -> bool:
    """A named tuple is a record."""
    return isinstance(value, list | range) or type(value) is tuple


def _is_of_pandas(value: Any) -> bool:
    return _is(value, "pandas", "DataFrame", "Series")


def _is_sequence(value: Any) -> bool:
    is_other = _is(value, "polars", "DataFrame", "Series") or _is(value, "datasets", "Dataset")
    return _is_plain(value) or _is_array(value) or _is_of_pandas(value) or is_other


def bounds(length: int, parts: int) -> list[range]:
    """Blocks in order, so that joining needs no record of the split. The first ones have the remainder."""
    size, remainder = divmod(length, parts)
    starts = [index * size + min(index, remainder) for index in range(parts + 1)]
    return [range(*pair) for pair in itertools.pairwise(starts)]


def part_of(name: str, value: Any, index: int, parts: int) -> Any:
    """A dict is taken for columns, such as a tokenizer's, and each of its values is cut."""
    if isinstance(value, Mapping) and value and all(map(_is_sequence, value.values())):
        if len(set(map(len, value.values()))) > 1:
            raise HpcSessionError(f"Cannot split {name}: its values differ in length. Split each by itself.", "usage")
        return {key: part_of(name, column, index, parts) for key, column in value.items()}
    if not _is_sequence(value):
        raise HpcSessionError(
            f"Cannot split {name}, which is a {type(value).__name__}. Make it {_KINDS}, or push it whole.", "usage"
        )
    block = bounds(len(value), parts)[index]
    if _is(value, "datasets", "Dataset"):
        return value.select(block)
    return (value.iloc if _is_of_pandas(value) else value)[block.start : block.stop]


def concatenate(name: str, parts: Mapping[int, Any]) -> Any:
    """`parts` are by rank."""
    # A rank without items may have `[]` where the others have tensors.
    filled = {rank: part for rank, part in parts.items() if not _is_empty(part)} or dict([next(iter(parts.items()))])
    values = list(filled.values())
    if all(isinstance(part, Mapping) for part in values):
        return _concatenate_mappings(name, filled)
    if odd := [rank for rank, part in filled.items() if not _is_sequence(part)]:
        raise HpcSessionError(
            f"Cannot join {name}: on {name_ranks(odd)} it is a single {type(filled[odd[0]]).__name__}, and not "
            f"{_KINDS}. `--rank all` brings a list of each rank's value.",
            "cannot_copy",
        )
    try:
        if len(kinds := {type(part).__name__ for part in values}) > 1:
            raise TypeError(f"its type differs among the ranks ({', '.join(sorted(kinds))})")
        return _concatenate(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise HpcSessionError(
            f"Cannot join {name}: {str(error).rstrip('.')}. `--rank all` brings the parts as a list.", "cannot_copy"
        ) from None


def _is_empty(value: Any) -> bool:
    return (_is_sequence(value) or isinstance(value, Mapping)) and not len(value)


def _concatenate(values: Sequence[Any]) -> Any:
    first = values[0]
    if _is_plain(first):
        return (tuple if type(first) is tuple else list)(itertools.chain(*values))
    if _is(first, "numpy", "ndarray"):
        numpy = sys.modules["numpy"]
        return (numpy.ma if _is(first, "numpy.ma", "MaskedArray") else numpy).concatenate(values)
    if _is(first, "torch", "Tensor"):
        return sys.modules["torch"].cat(values)
    if _is(first, "datasets", "Dataset"):
        return sys.modules["datasets"].concatenate_datasets(values)
    if _is_of_pandas(first):
        # A frame that each rank has made is numbered from 0. One that was split has its labels, and keeps them.
        is_fresh = all(_is(each.index, "pandas", "RangeIndex") and each.index.start == 0 for each in values)
        return sys.modules["pandas"].concat(values, ignore_index=is_fresh and len(values) > 1)
    return sys.modules["polars"].concat(values)


def _concatenate_mappings(name: str, parts: Mapping[int, Mapping[Any, Any]]) -> dict[Any, Any]:
    """Either each rank has its own keys, or all have the same columns."""
    merged = {key: value for part in parts.values() for key, value in part.items()}
    if len(merged) == sum(map(len, parts.values())):
        return merged
    if any(part.keys() != merged.keys() for part in parts.values()) or not all(isinstance(key, str) for key in merged):
        raise HpcSessionError(
            f"Cannot join {name}: the ranks share keys that are no columns' names. `--rank all` brings each rank's.",
            "cannot_copy",
        )
    return {key: concatenate(f"{name}[{key!r}]", {rank: part[key] for rank, part in parts.items()}) for key in merged}
