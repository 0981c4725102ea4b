"""Carries one value of a `map`, in either direction. A large one goes through a file, or in chunks that are asked for.

Both ends are generators, which yield what they say, and are sent the answer.
"""

import logging
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from hpc_session.protocol import map_link
from hpc_session.values import serialization

T = TypeVar("T")
Turn = tuple[map_link.Move, Sequence[Any]]  # with its buffers
Dialogue = Generator[Turn, Turn, T]
_INLINE = 1 << 20
_log = logging.getLogger(__name__)


def store(packed: serialization.Serialized, folder: Path | None, name: str) -> str:
    """Returns the file's name, or nothing if the value is better sent."""
    if not folder or serialization.total(packed.sizes) <= _INLINE:
        return ""
    try:
        with (folder / name).open("wb") as file:
            file.writelines(packed.chunks())
    except OSError:
        _log.debug("%s is sent in chunks.", name, exc_info=True)
        (folder / name).unlink(missing_ok=True)
        return ""
    return name


def send(packed: serialization.Serialized, file: str, index: int = 0) -> Dialogue[Turn]:
    """Returns the other end's next turn."""
    chunks = iter(()) if file else packed.chunks()
    answer = yield map_link.Parcel(packed.sizes, file, index), [] if file else [next(chunks)]
    while isinstance(answer[0], map_link.WantChunk):
        answer = yield map_link.Chunk(), [next(chunks)]
    return answer


def receive(parcel: map_link.Parcel, buffers: Sequence[Any], folder: Path) -> Dialogue[bytearray]:
    if parcel.file:
        return serialization.read(str(folder / parcel.file), parcel.sizes)
    data = bytearray(buffers[0])
    while len(data) < serialization.total(parcel.sizes):
        data += (yield map_link.WantChunk(), [])[1][0]
    return data
