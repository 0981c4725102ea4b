"""Before a cell: brings the notebook's source files to the nodes that can't see its folder."""

import contextlib
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import xxhash

from hpc_session.client import link, source_files
from hpc_session.protocol import client_link, file_link, messages
from hpc_session.storage import records
from hpc_session.transport.node_copies import NodeAsker
from hpc_session.util.units import format_bytes
from hpc_session.util.wording import some

Stamp = tuple[int, int, int]
_FETCHED = "fetched.msgpack"


@contextlib.contextmanager
def asking_nodes(record: records.Record, engines: client_link.EngineList, seconds: float = 120) -> Iterator[NodeAsker]:
    with link.Link(record) as asker:
        yield NodeAsker(engines.hosts, lambda ask: asker.ask(ask, client_link.Answers, seconds + 10), seconds)


def note_fetched(record: records.Record, files: Iterable[Path]) -> None:
    """As long as they stay as they are, these are not sent back."""
    times = _fetched(record) | {os.fsencode(path): path.stat().st_mtime_ns for path in files}
    records.write(records.folder(record.name) / _FETCHED, msgspec.msgpack.encode(times))


def _fetched(record: records.Record) -> dict[bytes, int]:
    path = records.folder(record.name) / _FETCHED
    return msgspec.msgpack.decode(path.read_bytes(), type=dict[bytes, int]) if path.exists() else {}


class SourceSync:
    def __init__(self, record: records.Record) -> None:
        self._record, self._lock = record, threading.Lock()
        self._unable: dict[str, list[int]] = {}  # the nodes that can't see each folder
        self._folder, self._digests, self._folders = "", dict[str, tuple[Stamp, str]](), dict[str, str]()  # as sent

    def update(self, cwd: bytes, engines: client_link.EngineList, tell: Callable[[list[str]], None]) -> None:
        """`tell` leaves out what it has told before."""
        with self._lock:
            if not engines.has_other_hosts or not (nodes := self._unable_to_see(folder := os.fsdecode(cwd), engines)):
                return
            found = source_files.scan(folder, lambda target: not self._unable_to_see(target, engines))
            fetched = _fetched(self._record)
            for name, status in list(found.files.items()) if fetched else ():
                if fetched.get(os.path.join(cwd, os.fsencode(name))) == status.st_mtime_ns:
                    del found.files[name]
            notes = [_introduction([engines.hosts[node] for node in nodes])]
            if found.too_large:
                limit = format_bytes(source_files.LARGEST_TEXT)
                notes.append(f"Not copied to the ranks, since they are over {limit}: {some(sorted(found.too_large))}.")
            tell([*map(messages.printable, notes)])
            now = folder, _digests(folder, found, self._digests if folder == self._folder else {}), found.folders
            if now != (self._folder, self._digests, self._folders):
                with asking_nodes(self._record, engines) as asker:
                    tell([*map(messages.printable, _send(*now, nodes, asker))])
                self._folder, self._digests, self._folders = now

    def _unable_to_see(self, folder: str, engines: client_link.EngineList) -> list[int]:
        if folder not in self._unable:
            with asking_nodes(self._record, engines) as asker:
                self._unable[folder] = _look_for_marker(folder, asker)
        return self._unable[folder]


def _introduction(hosts: list[str]) -> str:
    return (
        f"{some(hosts)} can't see the notebook's folder, so its source files are copied there before each cell, but "
        "not its data. `%hpc_ddp push` sends data, and `%hpc_ddp fetch PATH` brings files back."
    )


def _look_for_marker(folder: str, asker: NodeAsker) -> list[int]:
    """A folder of the same name may be another, so the nodes look for a new file. Returns those that miss it."""
    marker = Path(folder, f".hpc-session-{secrets.token_hex(8)}")
    with contextlib.suppress(OSError):
        marker.touch()
    name = marker.name.encode() if (is_made := marker.exists()) else b""
    try:
        answers = asker.each(file_link.SeesFolder(os.fsencode(folder), name), range(len(asker.hosts)), bool)
    finally:
        if is_made:
            marker.unlink(missing_ok=True)
    return [node for node, sees in answers.items() if not sees]


def _digests(
    folder: str, found: source_files.SourceFiles, known: dict[str, tuple[Stamp, str]]
) -> dict[str, tuple[Stamp, str]]:
    digests = {}
    for name, status in found.files.items():
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if name in known and known[name][0] == stamp:
            digests[name] = known[name]
        elif source := _read(folder, os.fsencode(name)):
            digests[name] = stamp, xxhash.xxh3_128_hexdigest(source.data)
    return digests


def _read(folder: str, name: bytes) -> file_link.SourceFile | None:
    """None for a file that Python could not import here either."""
    try:
        status = (path := Path(folder, os.fsdecode(name))).stat()
        return file_link.SourceFile(name, path.read_bytes(), status.st_mode & 0o777 | 0o600, status.st_mtime_ns)
    except (FileNotFoundError, PermissionError):
        return None


def _send(
    folder: str, now: dict[str, tuple[Stamp, str]], folders: dict[str, str], nodes: list[int], asker: NodeAsker
) -> Iterator[str]:
    """Yields what the user must know."""
    path, digests = os.fsencode(folder), [(os.fsencode(name), digest) for name, (_, digest) in now.items()]
    made = [(os.fsencode(name), os.fsencode(target)) for name, target in folders.items()]
    found = asker.each(file_link.CompareSources(path, digests, made), nodes, file_link.Differences)
    by_need: dict[tuple[tuple[bytes, ...], ...], list[int]] = {}
    for node, differences in found.items():
        deleted = sorted(name for name in differences.surplus if not os.path.exists(os.path.join(path, name)))
        by_need.setdefault((tuple(differences.needed), tuple(deleted)), []).append(node)
    for (needed, gone), its_nodes in by_need.items():
        for put in _in_chunks(folder, needed, list(gone)):
            for node, backups in asker.each(put, its_nodes, list[bytes]).items():
                if backups:
                    yield (
                        f"{asker.hosts[node]} had its own files in the place of the notebook's. They are now "
                        f"{some(map(os.fsdecode, backups))}. To leave a file alone, name it in .hpcignore."
                    )


def _in_chunks(folder: str, names: Sequence[bytes], deleted: list[bytes]) -> Iterator[file_link.PutSources]:
    put, size = file_link.PutSources(os.fsencode(folder), [], deleted), 0
    for source in filter(None, (_read(folder, name) for name in names)):
        if size > file_link.CHUNK:
            yield put
            put, size = file_link.PutSources(put.folder, [], []), 0
        put.sources.append(source)
        size += len(source.data)
    yield from [put] if put.sources or put.deleted else ()
