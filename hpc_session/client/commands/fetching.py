"""`fetch`: copies files from the nodes into the notebook's folder."""

import os
from pathlib import Path

from hpc_session.client import frontend, link
from hpc_session.client.source_sync import asking_nodes, note_fetched
from hpc_session.errors import HpcSessionError, Interrupted
from hpc_session.protocol import client_link, file_link, messages
from hpc_session.protocol.file_link import NodeFile
from hpc_session.storage import records
from hpc_session.transport import node_copies
from hpc_session.util.units import format_bytes
from hpc_session.util.wording import some

_BEFORE_STOP = 10


def fetch(record: records.Record, path: str, rank: int | str | None) -> list[Path]:
    """From all nodes, or from that rank's. Returns the files, with those that were here already."""
    engines, folder = link.ask(record, client_link.GetEngines(), client_link.EngineList), Path.cwd()
    if rank is not None and str(rank) not in map(str, range(len(engines.nodes))):
        raise HpcSessionError(f"--rank {rank!s:.100}: expected a number from 0 to {len(engines.nodes) - 1}.", "usage")
    if not path or "\0" in path:
        raise HpcSessionError("Name a file or a folder, as in `%hpc_ddp fetch model.pt`.", "usage")
    nodes = range(len(engines.hosts)) if rank is None else [engines.nodes[int(rank)]]
    with asking_nodes(record, engines) as asker:
        found = asker.each(file_link.ListFiles(os.fsencode(folder), os.fsencode(path)), nodes, list[NodeFile])
        if not any(found.values()):
            hosts = some(engines.hosts[node] for node in nodes)
            raise HpcSessionError(f"{hosts}: the ranks have written no file at {path}. Check its name.", "file")
        if any(len(files) > file_link.MOST_FILES for files in found.values()):
            raise HpcSessionError(
                f"{path} has over {file_link.MOST_FILES:,} files. Pack them with tar in a rank cell first.", "limit"
            )
        chosen: dict[bytes, tuple[int, NodeFile]] = {}
        for node, files in found.items():
            chosen = {file.name: (node, file) for file in files} | chosen
        targets = {file: node_copies.target(folder, file) for _, file in chosen.values()}
        wanted = [(node, file) for node, file in chosen.values() if not _is_there(targets[file], file)]
        copier = _copy(asker, wanted, folder)
    note_fetched(record, [targets[file] for file in copier.copied])
    said = f"Fetched {node_copies.describe(len(copier.copied), copier.size)} into {folder}."
    frontend.say(messages.printable(said if wanted else f"{path} is here already."))
    others = [file for files in found.values() for file in files if file is not chosen[file.name][1]]
    notes = {
        "Other nodes have their own {}. This is the lowest rank's, and --rank chooses another.": _names(others),
        "Other files were in the way. They are now {}.": [os.path.relpath(name, folder) for name in copier.backups],
        "Not fetched, since the ranks are still writing them: {}. Try again.": _names(copier.changed),
    }
    for note, names in notes.items():
        if names:
            frontend.say(messages.printable(note.format(some(names))), "stderr")
    return sorted(targets[file] for file in targets.keys() - copier.changed)


def require_room(record: records.Record) -> None:
    """Before a typed `stop`, which copies the files that would go with the nodes."""
    try:
        engines = link.ask(record, client_link.GetEngines(), client_link.EngineList, _BEFORE_STOP)
        with asking_nodes(record, engines, _BEFORE_STOP) as asker:
            found = asker.each(file_link.ListFiles(b"/", None), range(len(engines.hosts)), list[NodeFile])
    except HpcSessionError:  # such a session must be stopped all the more, and its end says what was lost
        return
    files = [file for its in found.values() for file in its]
    size = sum(file.size for file in files)
    room = node_copies.free_space(node_copies.rescue_folder(engines.cwd, "")) // 2
    if size > room or any(len(its) > file_link.MOST_FILES for its in found.values()):
        raise HpcSessionError(
            f"The ranks have written {node_copies.describe(len(files), size)}, which would go with their nodes. A stop "
            f"copies at most {file_link.MOST_FILES:,} files of {format_bytes(room)}, so the session goes on. Use "
            "`%hpc_ddp fetch PATH` for those that you need, and then `%hpc_ddp stop --now`.",
            "limit",
        )


def _names(files: list[NodeFile]) -> list[str]:
    return sorted({os.fsdecode(file.name) for file in files})


def _is_there(path: Path, file: NodeFile) -> bool:
    return path.exists() and path.stat().st_size == file.size and node_copies.is_version(path, file.modified)


def _copy(asker: node_copies.NodeAsker, wanted: list[tuple[int, NodeFile]], folder: Path) -> node_copies.Copier:
    total, line = sum(file.size for _, file in wanted), frontend.StatusLine()
    if total > (free := node_copies.free_space(folder)):
        raise HpcSessionError(
            f"These files have {format_bytes(total)}, and {folder} has {format_bytes(free)} free. Fetch fewer.", "limit"
        )
    copier = node_copies.Copier(
        asker, lambda size: line.draw(f"Fetching: {format_bytes(size)} of {format_bytes(total)}")
    )
    try:
        for node in sorted({node for node, _ in wanted}):
            copier.copy(node, [file for its, file in wanted if its == node], folder)
    except KeyboardInterrupt:
        raise Interrupted("The fetch was interrupted. The files that had arrived are whole.") from None
    finally:
        line.erase()
    return copier
