"""Before a cell: brings the notebook's source files to the nodes that can't see its folder."""

import contextlib
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from hpc_session.client import link, source_files
from hpc_session.protocol import client_link, file_link, messages
from hpc_session.storage import records
from hpc_session.transport.node_copies import NodeAsker
from hpc_session.util.units import format_bytes
from hpc_session.util.wording import some

Stamp = tuple[int, int, int]


@contextlib.contextmanager
def asking_nodes(record: records.Record, engines: client_link.EngineList) -> Iterator[NodeAsker]:
    with link.Link(record) as asker:
        yield NodeAsker(engines.hosts, lambda ask: asker.ask(ask, client_link.Answers, ask.seconds + 10))


@dataclass
class _Folder:
    nodes: list[int]  # that can't see it
    sent: dict[str, tuple[Stamp, str]] | None = None  # each file's, with its digest


class SourceSync:
    def __init__(self, record: records.Record) -> None:
        self._record, self._folders, self._lock = record, dict[str, _Folder](), threading.Lock()
        self._latest = ""

    def update(self, cwd: bytes, engines: client_link.EngineList, tell: Callable[[list[str]], None]) -> None:
        """`tell` leaves out what it has told before."""
        if not engines.has_other_hosts:
            return
        with self._lock:
            folder = os.fsdecode(cwd)
            if folder not in self._folders:
                with asking_nodes(self._record, engines) as asker:
                    self._folders[folder] = _Folder(_unable_to_see(folder, asker))
            if not (state := self._folders[folder]).nodes:
                return
            found = source_files.scan(folder)
            notes = [_introduction([engines.hosts[node] for node in state.nodes])]
            if found.too_large:
                limit = format_bytes(source_files.LARGEST_TEXT)
                notes.append(f"Not copied to the ranks, since they are over {limit}: {some(sorted(found.too_large))}.")
            tell([*map(messages.printable, notes)])
            now = _digests(folder, found, state.sent or {})
            if now != state.sent or folder != self._latest:  # folders can lie within each other
                with asking_nodes(self._record, engines) as asker:
                    tell([*map(messages.printable, _send(folder, state.nodes, now, asker))])
                state.sent, self._latest = now, folder


def _introduction(hosts: list[str]) -> str:
    return (
        f"{some(hosts)} can't see the notebook's folder, so its source files are copied there before each cell, but "
        "not its data. `%hpc_ddp push` sends data, and `%hpc_ddp fetch PATH` brings files back."
    )


def _unable_to_see(folder: str, asker: NodeAsker) -> list[int]:
    """A folder of the same name may be another, so the nodes look for a new file."""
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


def _send(folder: str, nodes: list[int], now: dict[str, tuple[Stamp, str]], asker: NodeAsker) -> Iterator[str]:
    """Yields what the user must know."""
    path, digests = os.fsencode(folder), [(os.fsencode(name), digest) for name, (_, digest) in now.items()]
    found = asker.each(file_link.CompareSources(path, digests), nodes, file_link.Differences)
    for node, differences in found.items():
        if differences.kept:
            names = some(map(os.fsdecode, differences.kept))
            yield f"The ranks on {asker.hosts[node]} have written their own {names}, and keep it."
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
