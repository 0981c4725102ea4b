"""push and pull. Large values travel once: through a private file where the ranks see one, since CURVE is slow."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from hpc_session.client import frontend, link
from hpc_session.client.attachment import Attachment
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import cell_link, client_link, rank_link
from hpc_session.storage import records
from hpc_session.util.units import format_bytes
from hpc_session.util.wording import name_ranks
from hpc_session.values import functions, sequences, serialization

_INLINE = 4 << 20  # for all ranks together
_SHOW_PROGRESS = 32 << 20


def push(session: Attachment, values: dict[str, Any], split: bool) -> None:
    """Nothing is assigned until every rank has its values."""
    size = len(session.engines().identities)
    with _transferring(session, None):
        for rank in range(size) if split else ():
            parts = {name: sequences.part_of(name, value, rank, size) for name, value in values.items()}
            _send(session, serialization.pack(parts), [rank])
        if not split:
            _send(session, serialization.pack(values), None)
        session.call(cell_link.Assign(), action=client_link.UserAction("push", " ".join(values)))


def _send(session: Attachment, packed: serialization.Serialized, target: list[int] | None) -> None:
    """To one rank, or to all."""
    size = serialization.total(packed.sizes)
    if size * len(target or session.engines().identities) <= _INLINE:
        session.call(cell_link.Unpack(packed.sizes), target, [b"".join(packed.chunks())])
        return
    local, first = is_local(session), target or [0]
    with _progress("push", size) as show, _shared_file(session, first[0], local) as path:
        if path:
            try:
                with open(path, "wb") as file:
                    file.writelines(_counted(packed.chunks(), show))
            except OSError as error:
                raise HpcSessionError(
                    f"Cannot write {path}: {error.strerror}. Free some space there.", "file"
                ) from None
        else:
            session.call(cell_link.Discard(), first)  # what an abandoned push may have left
            for chunk in _counted(packed.chunks(), show):
                session.call(cell_link.PutChunk(), first, [chunk])
        is_mapped = bool(path and local)
        unpack = cell_link.Unpack(
            packed.sizes, os.fsencode(path) if path else None, is_mapped, not (is_mapped or target)
        )
        session.call(unpack, target)


def pull(session: Attachment, names: list[str], ranks: list[int], gather: bool) -> list[dict[str, Any]]:
    """For each of the ranks, the values by name."""
    with _transferring(session, ranks):
        packed = session.call(
            cell_link.Pack(names, _INLINE // len(ranks), ranks if gather else None), None if gather else ranks
        )
        if (size := sum(serialization.total(sizes) for sizes, _ in packed.values())) > serialization.LIMIT:
            raise HpcSessionError(
                f"{format_bytes(size)} is over the limit of {format_bytes(serialization.LIMIT)}. Pull from one rank, "
                "or save to files with torch.save.",
                "limit",
            )
        pulled = []
        for rank in ranks:
            sizes, buffers = packed[rank]
            pulled.append(
                serialization.unpack(bytearray(buffers[0]) if buffers else _pull_large(session, rank, sizes), sizes)
            )
    for values, needs in reversed(pulled):
        functions.supply(needs, values)
    return [values for values, _ in pulled]


def require_same_run(session: Attachment, names: Sequence[str], ranks: list[int]) -> None:
    """Where a cell has set a variable on some ranks, and failed first on others, those have an earlier one."""
    ask = client_link.Ask(rank_link.GetOrigins([name.partition(".")[0] for name in names]), ranks)
    origins = link.ask(session.record, ask, client_link.Answers).values
    if len(set(map(tuple, origins.values()))) <= 1:
        return
    entries = link.ask(session.record, client_link.GetCellHistory(), client_link.CellHistory).entries
    order = {entry.action.name: index for index, entry in enumerate(entries)}
    for name, cells in zip(names, zip(*origins.values(), strict=True), strict=True):
        failed = [order[cell] for cell in cells if cell in order and entries[order[cell]].outcome.status != "ok"]
        if stale := [
            rank for rank, cell in zip(origins, cells, strict=True) if order.get(cell, -1) < max(failed or [-1])
        ]:
            raise HpcSessionError(
                f"Cannot join {name}: {entries[max(failed)].action.name} did not set it on {name_ranks(stale)}, so "
                "that part is from an earlier run. Run the cell again there. `--rank all` brings the parts as a list.",
                "cannot_copy",
            )


def _pull_large(session: Attachment, rank: int, sizes: list[int]) -> bytearray:
    with _shared_file(session, rank, is_local(session)) as path, _progress("pull", serialization.total(sizes)) as show:
        if path:
            show(0)
            session.call(cell_link.WriteToFile(os.fsencode(path)), [rank])
            data = serialization.read(path, sizes)
        else:
            data = bytearray()
            while len(data) < serialization.total(sizes):
                data += session.call(cell_link.GetChunk(), [rank])[rank][1][0]
                show(len(data))
    session.call(cell_link.Discard(), [rank])
    return data


def is_local(session: Attachment) -> bool:
    return all(rank.host == socket.gethostname() for rank in session.snapshot().ranks)


@contextlib.contextmanager
def _shared_file(session: Attachment, rank: int, local: bool) -> Iterator[str | None]:
    """A private file that this rank can see too, or None."""
    try:
        descriptor, path = tempfile.mkstemp(".parcel", dir=None if local else records.folder(session.record.name))
    except OSError:
        yield None
        return
    os.close(descriptor)
    try:
        seen, _ = session.call(cell_link.CanRead(os.fsencode(path)), [rank])[rank]
        yield path if seen else None
    finally:
        os.unlink(path)


@contextlib.contextmanager
def _transferring(session: Attachment, ranks: list[int] | None) -> Iterator[None]:
    """A transfer is several calls, and a rank holds one set of values at a time."""
    with session.transfer_lock:
        try:
            yield
        except BaseException:
            with contextlib.suppress(HpcSessionError):
                session.call(cell_link.Discard(), ranks, waits=False)
            raise


@contextlib.contextmanager
def _progress(verb: str, size: int) -> Iterator[Callable[[int], None]]:
    line = frontend.StatusLine()

    def show(done: int) -> None:
        if size >= _SHOW_PROGRESS:
            filled = 20 * done // size
            line.draw(f"{verb} |{'█' * filled:<20}| {format_bytes(done)} of {format_bytes(size)}")

    try:
        yield show
    finally:
        line.erase()


def _counted(chunks: Iterable[bytes], show: Callable[[int], None]) -> Iterator[bytes]:
    done = 0
    for chunk in chunks:
        yield chunk
        done += len(chunk)
        show(done)
