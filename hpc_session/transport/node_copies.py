"""Copies files from the nodes, through their agents: for `fetch`, and before a job's nodes are given back."""

import contextlib
import filecmp
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hpc_session.errors import HpcSessionError
from hpc_session.protocol import client_link, file_link
from hpc_session.protocol.file_link import CHUNK, NodeFile
from hpc_session.storage import records
from hpc_session.util import file_tree
from hpc_session.util.units import format_bytes
from hpc_session.util.wording import count

T = TypeVar("T")
_MOST_PIECES = 1000


class NodeAsker:
    def __init__(
        self, hosts: Sequence[str], ask: Callable[[client_link.AskNodes], client_link.Answers], seconds: float = 120
    ) -> None:
        self.hosts, self._ask, self._seconds = hosts, ask, seconds

    def each(self, question: file_link.FileQuestion, nodes: Sequence[int], kind: type[T]) -> dict[int, T]:
        answers = self._ask(client_link.AskNodes(question, list(nodes), self._seconds))
        for node, (problem, why) in answers.missing.items():
            raise HpcSessionError(f"On {self.hosts[node]}: {why.rstrip('.')}.", problem)
        return {node: msgspec.convert(answers.values[node], kind) for node in nodes}

    def one(self, question: file_link.FileQuestion, node: int, kind: Any) -> Any:
        return self.each(question, [node], kind)[node]


@dataclass
class Copier:
    """A file appears whole or not at all, with its node's time. It replaces only an earlier version of itself."""

    asker: NodeAsker
    on_progress: Callable[[int], None] = lambda size: None
    copied: list[NodeFile] = field(default_factory=list)
    changed: list[NodeFile] = field(default_factory=list)  # while they were read
    backups: list[str] = field(default_factory=list)  # of other files that were in the way
    size: int = 0

    def copy(self, node: int, files: Sequence[NodeFile], folder: Path, unless_as_in: Path | None = None) -> None:
        for batch in _batches(files):
            pieces = self.asker.one(file_link.ReadFiles([(file, 0) for file in batch]), node, list[bytes | None])
            done = [file for file, first in zip(batch, pieces, strict=True) if self._write(node, file, first, folder)]
            for file in done:
                if unless_as_in:
                    _remove_if_equal(target(folder, file), target(unless_as_in, file))
            self.copied += done
            self.changed += [file for file in batch if file not in done]
            self.asker.one(file_link.NoteFetched(done), node, None)

    def _write(self, node: int, file: NodeFile, piece: bytes | None, folder: Path) -> bool:
        path = target(folder, file)
        draft = path.with_name(f".fetching-{secrets.token_hex(4)}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as opened:
                while piece is not None:
                    self.size += opened.write(piece)
                    self.on_progress(self.size)
                    if opened.tell() >= file.size:
                        break
                    (piece,) = self.asker.one(file_link.ReadFiles([(file, opened.tell())]), node, list[bytes | None])
            if piece is not None:
                os.utime(draft, ns=(file.modified, file.modified))
                if path.exists() and not is_version(path, file.earlier):
                    self.backups.append(file_tree.back_up(str(path)))
                draft.replace(path)
        except OSError as error:
            raise HpcSessionError(f"Cannot write {path}: {error.strerror}.", "file") from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        return piece is not None


def _remove_if_equal(own: Path, other: Path) -> None:
    if other.is_file() and filecmp.cmp(own, other, shallow=False):
        own.unlink()
        with contextlib.suppress(OSError):  # it holds others
            os.removedirs(own.parent)


def target(folder: Path, file: NodeFile) -> Path:
    if (name := Path(os.fsdecode(file.name))).is_absolute() or ".." in name.parts:
        raise HpcSessionError(f"{name} would lie outside {folder}.", "file")
    return folder / name


def is_version(path: Path, modified: int) -> bool:
    """A file system may keep only whole seconds."""
    return bool(modified) and path.stat().st_mtime_ns in (modified, modified // 10**9 * 10**9)


def rescue_folder(cwd: str, job_id: str) -> Path:
    """For the files that would go with a job's nodes."""
    return (Path(cwd) if os.access(cwd, os.W_OK) else records.root().parent) / f"{file_link.RESCUED}{job_id}"


def describe(number: int, size: int) -> str:
    return count(number, "file") + f" of {format_bytes(size)}" * (size >= 1 << 20)


def free_space(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def _batches(files: Sequence[NodeFile]) -> Iterator[list[NodeFile]]:
    batch, size = list[NodeFile](), 0
    for file in files:
        if batch and (size + file.size > CHUNK or len(batch) == _MOST_PIECES):
            yield batch
            batch, size = [], 0
        batch.append(file)
        size += file.size
    yield from [batch] if batch else ()
