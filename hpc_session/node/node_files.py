"""A node's copy of the notebook's source files, and the files that its ranks write."""

import contextlib
import glob
import heapq
import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from hpc_session.errors import HpcSessionError
from hpc_session.protocol import agent_link, file_link
from hpc_session.protocol.file_link import NodeFile
from hpc_session.storage import mirrors, records
from hpc_session.util import file_tree

_LARGEST_SOURCE = 64 << 20
_LOG = re.compile(rb"\.(log|txt|out|err|csv|tsv|jsonl)$|tfevents")  # of use while it is being written
_Digests = list[tuple[bytes, str]]


class NodeFiles:
    def __init__(self, ticket: agent_link.Ticket) -> None:
        self._began, self._is_in_a_job = time.time_ns(), ticket.ephemeral is not None
        self._disposable = [os.fsdecode(folder) for folder in ticket.ephemeral or ()]
        self._made: list[str] = []
        self._synced: list[str] = []
        self.cwd = os.fsdecode(ticket.cwd)
        self._copies: dict[str, str] = {}  # the digest of each file that the notebook has, or has had, too
        self._safe: dict[str, tuple[int, int]] = {}  # the size and the time of each that the notebook has now

    @property
    def ephemeral(self) -> list[str]:
        """The folders whose files the user can't reach after the session."""
        later = [folder for folder in self._synced if folder != self.cwd]
        found = {*self._disposable, *self._made, *later} if self._is_in_a_job else set()
        return sorted(folder for folder in found if not _is_within(folder, found - {folder}))

    def make(self, folder: bytes) -> str:
        is_new = not os.path.isdir(name := os.fsdecode(folder))
        local = mirrors.make(name)
        self._made += [local] if is_new and local not in self._made else []
        return local

    def answer(self, question: file_link.FileQuestion) -> Any:
        match question:
            case file_link.SeesFolder(folder, marker):
                if marker:
                    return os.path.exists(os.path.join(folder, marker))
                ours = [*self._made, *self._read_copies()]
                return os.path.isdir(folder) and not any(_is_within(each, [os.fsdecode(folder)]) for each in ours)
            case file_link.CompareSources(folder, digests, folders):
                _make_folders(local := self.make(folder), folders)
                with self._keeping_copies():
                    return self._compare(local, digests)
            case file_link.PutSources():
                with self._keeping_copies():
                    return self._put(self.make(question.folder), question)
            case file_link.ListFiles(folder, path):
                local = mirrors.find(os.fsdecode(folder))
                if path is None:
                    return heapq.nlargest(file_link.MOST_FILES + 1, self.unfetched(local), lambda file: file.modified)
                return list(itertools.islice(self._under(local, os.fsdecode(path)), file_link.MOST_FILES + 1))
            case file_link.ReadFiles(pieces):
                return [_read(*piece) for piece in pieces]
            case file_link.NoteFetched(files):
                self._safe |= {os.fsdecode(file.path): (file.size, file.modified) for file in files}
                return None

    # Source files

    def _read_copies(self) -> dict[str, str]:
        """A host outlives the session, and the next one must know which files it may replace."""
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            stored = msgspec.json.decode(_list_of_copies().read_bytes(), type=_Digests)
            self._copies |= {os.fsdecode(path): digest for path, digest in stored}
        return self._copies

    @contextlib.contextmanager
    def _keeping_copies(self) -> Iterator[None]:
        before = None if self._disposable else dict(self._read_copies())
        try:
            yield
        finally:
            if before not in (None, self._copies):
                _list_of_copies().parent.mkdir(0o700, parents=True, exist_ok=True)
                digests = [(os.fsencode(path), digest) for path, digest in self._copies.items()]
                records.write(_list_of_copies(), msgspec.json.encode(digests))

    def _compare(self, folder: str, digests: _Digests) -> file_link.Differences:
        self._synced += [] if folder in self._synced else [folder]
        found, wanted = file_link.Differences([], []), set()
        for name, digest in digests:
            wanted.add(path := os.path.join(folder, os.fsdecode(name)))
            if (here := _digest(path)) == digest:
                self._note_copy(path, digest)
            elif here is None or self._copies.get(path) != digest:  # or only the ranks have changed it
                found.needed.append(name)
        surplus = [path for path in self._copies.keys() - wanted if _is_within(path, [folder])]
        found.surplus = [os.fsencode(os.path.relpath(path, folder)) for path in surplus]
        return found

    def _is_dispensable(self, path: str, digest: str | None) -> bool:
        if digest is None or digest == self._copies.get(path) or self._safe.get(path) == _stamp(os.stat(path)):
            return True
        return _is_within(path, self._disposable) and os.stat(path).st_ctime_ns < self._began  # it is the image's

    def _put(self, folder: str, put: file_link.PutSources) -> list[bytes]:
        """Returns the new names of the node's own files that were in the way."""
        for path in (os.path.join(folder, os.fsdecode(name)) for name in put.deleted):
            if path in self._copies and _digest(path) == self._copies.pop(path):
                os.unlink(path)
        backups = []
        for source in put.sources:
            path, digest = os.path.join(folder, os.fsdecode(source.name)), xxhash.xxh3_128_hexdigest(source.data)
            if (here := _digest(path)) == digest:
                continue
            if not self._is_dispensable(path, here):
                backups.append(os.fsencode(file_tree.back_up(path)))
            (file := Path(path)).parent.mkdir(parents=True, exist_ok=True)
            records.write(file, source.data, source.mode)
            os.utime(path, ns=(source.modified, source.modified))
            for compiled in file.parent.glob(f"__pycache__/{glob.escape(file.stem)}.*.pyc"):
                compiled.unlink(missing_ok=True)  # Python would miss a second change within one second
            self._note_copy(path, digest)
        return backups

    def _note_copy(self, path: str, digest: str) -> None:
        self._copies[path], self._safe[path] = digest, _stamp(os.stat(path))

    # The ranks' files

    def unfetched(self, folder: str) -> Iterator[NodeFile]:
        settings = os.path.expanduser("~/.")  # as those of programs
        trees = (file_tree.walk(top, lambda entry: entry.path.startswith(settings)) for top in self.ephemeral)
        for entry in itertools.chain.from_iterable(trees):
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat()
                if status.st_ctime_ns >= self._began and self._safe.get(entry.path) != _stamp(status):
                    yield self._describe(entry.path, status, folder if _is_within(entry.path, [folder]) else "/")

    def _under(self, folder: str, given: str) -> Iterator[NodeFile]:
        """What lies outside the notebook's folder comes into it, under its last name."""
        pattern = os.path.expanduser(mirrors.find(given))
        is_literal = os.path.exists(os.path.join(folder, pattern))
        for match in [pattern] if is_literal else sorted(glob.glob(pattern, root_dir=folder)):
            top = os.path.normpath(os.path.join(folder, match))
            base = folder if _is_within(top, [folder]) else os.path.dirname(top)
            if os.path.isfile(top):
                yield self._describe(top, os.stat(top), base)
            for parent, _, names in os.walk(top):
                for path in filter(os.path.isfile, (os.path.join(parent, name) for name in sorted(names))):
                    with contextlib.suppress(FileNotFoundError):
                        is_source = path in self._copies and self._safe.get(path) == _stamp(os.stat(path))
                        if not is_source and "__pycache__" not in parent:
                            yield self._describe(path, os.stat(path), base)

    def _describe(self, path: str, status: os.stat_result, base: str) -> NodeFile:
        name, earlier = os.path.relpath(path, base), self._safe.get(path, (0, 0))[1]
        return NodeFile(os.fsencode(path), os.fsencode(name), *_stamp(status), earlier)


def _list_of_copies() -> Path:
    return records.root().with_name("source-copies.json")


def _is_within(path: str, folders: list[str] | set[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _make_folders(top: str, folders: list[tuple[bytes, bytes]]) -> None:
    for name, target in folders:
        if not os.path.lexists(path := os.path.join(os.fsencode(top), name)):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with contextlib.suppress(FileExistsError):  # by a node that shares this folder
                os.symlink(target, path) if target else os.mkdir(path)


def _digest(path: str) -> str | None:
    """None if nothing is there."""
    if not os.path.exists(path):
        return None
    is_comparable = os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_SOURCE
    return xxhash.xxh3_128_hexdigest(Path(path).read_bytes()) if is_comparable else ""


def _read(file: NodeFile, offset: int) -> bytes | None:
    try:
        with open(file.path, "rb") as opened:
            data = os.pread(opened.fileno(), min(file_link.CHUNK, file.size - offset), offset)
            size, modified = _stamp(os.fstat(opened.fileno()))
            has_only_grown = size >= file.size and _LOG.search(file.path)
            return data if has_only_grown or (size, modified) == (file.size, file.modified) else None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise HpcSessionError(f"Cannot read {os.fsdecode(file.path)}: {error.strerror}.", "file") from None
