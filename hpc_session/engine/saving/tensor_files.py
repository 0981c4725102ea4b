"""Tensors and other data in safetensors files, each under its checksum.

The library of that name needs all of a file's tensors in the host's memory at once, and a local file. So the format is
written and read here, a chunk at a time.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy
import torch
import xxhash

from hpc_session.engine.saving.folder import Folder
from hpc_session.protocol.save_format import StoredTensor
from hpc_session.storage import saves

CHUNK = 8 << 20
_SYNC_EVERY = 1 << 30  # one sync at the end could take longer than a save may stand still
_LONGEST_HEADER = 1 << 30
_DTYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2", "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint64": "U64",
    "uint32": "U32", "uint16": "U16", "uint8": "U8", "bool": "BOOL",
}  # fmt: skip


class _Header(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _size(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _chunks_of(tensor: Any) -> Iterator[Any]:
    """Views that cover it in row-major order."""
    if _size(tensor) <= CHUNK:
        yield from [tensor] * bool(tensor.numel())
    elif (row := _size(tensor) // len(tensor)) > CHUNK:
        for each in tensor:
            yield from _chunks_of(each)
    else:
        yield from tensor.split(CHUNK // row)


def bytes_of(tensor: Any) -> memoryview:
    flat = tensor.cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    # After `numpy()`, its storage could never be resized again, which FSDP2 does in each step.
    return numpy.from_dlpack(flat.as_strided(flat.shape, (1,)).view(torch.uint8)).data


def copy_bytes(data: bytes, target: Any) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it is read-only
        if data:
            target.copy_(torch.frombuffer(data, dtype=torch.uint8).view(target.dtype).view(target.shape))


@dataclass
class Blob:
    """A tensor, or bytes. Neither is copied."""

    source: Any

    def __post_init__(self) -> None:
        is_tensor = isinstance(self.source, torch.Tensor)
        self.size = _size(self.source) if is_tensor else self.source.nbytes
        dtype = _DTYPES.get(dtype_name(self.source)) if is_tensor else None
        self.dtype, self.shape = (dtype, tuple(self.source.shape)) if dtype else ("U8", (self.size,))
        self.alignment = self.source.element_size() if dtype else 1

    def chunks(self) -> Iterator[memoryview]:
        if isinstance(self.source, torch.Tensor):
            return map(bytes_of, _chunks_of(self.source))
        return (self.source[start : start + CHUNK] for start in range(0, self.size, CHUNK))

    def key(self, on_work: Callable[[], None]) -> str:
        checksum = _begin_checksum(self.dtype, self.shape)
        for chunk in self.chunks():
            checksum.update(chunk)
            on_work()
        return checksum.hexdigest()


def _begin_checksum(dtype: str, shape: Iterable[int]) -> xxhash.xxh3_128:
    return xxhash.xxh3_128(f"{dtype}{','.join(map(str, shape))};".encode())


def write(folder: Folder, name: str, blobs: Mapping[str, Blob], verifies: bool) -> int:
    """Returns the file's size. `verifies`: a thread of the user's may have changed a tensor since it got its key."""
    ordered, header, size = sorted(blobs.items(), key=lambda item: -item[1].alignment), {}, 0
    for key, blob in ordered:
        header[key] = _Header(blob.dtype, blob.shape, (size, size := size + blob.size))
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    pending, written = bytearray(len(text).to_bytes(8, "little") + text), 0

    def put(data: Any) -> None:
        nonlocal written
        folder.write(name, written, memoryview(data))
        if (written + len(data)) // _SYNC_EVERY > written // _SYNC_EVERY:
            folder.call("sync", name)
        written += len(data)

    for key, blob in ordered:
        checksum = _begin_checksum(blob.dtype, blob.shape)
        for chunk in blob.chunks():
            checksum.update(chunk if verifies else b"")
            if len(pending) + len(chunk) > CHUNK // 8:
                put(pending)
                put(chunk)
                pending = bytearray()
            else:
                pending += chunk
        if verifies and checksum.hexdigest() != key:
            raise RuntimeError("a thread has changed a tensor while it was being saved")
    put(pending)
    folder.call("sync", name)
    return written


class TensorReader:
    """All that it reads is checked against its key."""

    def __init__(self, folder: Folder, files: Mapping[str, list[str]]) -> None:
        self._folder = folder
        self._files = {key: name for name, keys in files.items() for key in keys}
        self._headers: dict[str, tuple[int, dict[str, _Header]]] = {}

    def _find(self, key: str) -> tuple[str, int, _Header]:
        name = self._files[key]
        if name not in self._headers:
            length = int.from_bytes(self._folder.read(name, 0, 8), "little")
            try:
                text = self._folder.read(name, 8, length) if length < _LONGEST_HEADER else b""
                self._headers[name] = 8 + length, msgspec.json.decode(text, type=dict[str, _Header])
            except (msgspec.DecodeError, UnicodeDecodeError):
                raise self._damaged(name) from None
        start, headers = self._headers[name]
        if key not in headers:
            raise self._damaged(name)
        return name, start + headers[key].data_offsets[0], headers[key]

    def _damaged(self, name: str) -> Exception:
        return saves.damaged(self._folder.path, f"{name} has changed since it was written")

    def _chunks(self, key: str, sizes: Iterable[int] | None = None) -> Iterator[bytes]:
        """It raises after the last, if they were wrong."""
        name, offset, header = self._find(key)
        checksum, total = _begin_checksum(header.dtype, header.shape), header.data_offsets[1] - header.data_offsets[0]
        for size in (min(CHUNK, total - at) for at in range(0, total, CHUNK)) if sizes is None else sizes:
            if len(data := self._folder.read(name, offset, size)) < size:
                raise self._damaged(name)
            checksum.update(data)
            offset += size
            yield data
        if checksum.hexdigest() != key:
            raise self._damaged(name)

    def verify(self, key: str) -> None:
        for _ in self._chunks(key):
            pass

    def read(self, key: str) -> bytearray:
        data = bytearray()
        for chunk in self._chunks(key):
            data += chunk
        return data

    def fill(self, target: Any, offset: tuple[int, ...], stored: Iterable[StoredTensor]) -> None:
        """`target` is the part of a tensor that begins at `offset`. `stored` is that tensor, or its shards."""
        target = target.detach()
        for piece in stored:
            begins = piece.offset or (0,) * len(piece.shape)
            if (begins, piece.shape, piece.dtype) == (offset, tuple(target.shape), dtype_name(target)):
                return self._read_into(target, piece.key)
            lows = list(map(max, begins, offset))
            highs = [min(a + n, b + m) for a, n, b, m in zip(begins, piece.shape, offset, target.shape, strict=True)]
            if all(low < high for low, high in zip(lows, highs, strict=True)):
                source = torch.empty(piece.shape, dtype=getattr(torch, piece.dtype), device="cpu")
                self._read_into(source, piece.key)
                target[_region(lows, highs, offset)].copy_(source[_region(lows, highs, begins)])

    def _read_into(self, target: Any, key: str) -> None:
        parts = list(_chunks_of(target))
        for data, part in zip(self._chunks(key, map(_size, parts)), parts, strict=True):
            copy_bytes(data, part)


def _region(lows: list[int], highs: list[int], origin: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(low - start, high - start) for low, high, start in zip(lows, highs, origin, strict=True))
