"""`fetch`: copies files from the nodes into the notebook's folder."""

import os
from pathlib import Path

from hpc_session.client import frontend, link
from hpc_session.client.source_sync import asking_nodes
from hpc_session.errors import HpcSessionError, Interrupted
from hpc_session.protocol import client_link, file_link, messages
from hpc_session.protocol.file_link import NodeFile
from hpc_session.storage import records
from hpc_session.transport import node_copies
from hpc_session.util.units import format_bytes
from hpc_session.util.wording import count, some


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
        ages = {file: _age(node_copies.target(folder, file), file) for _, file in chosen.values()}
        wanted = [(node, file) for node, file in chosen.values() if ages[file] in ("absent", "older")]
        copier = _copy(asker, wanted, folder)
    others = [file for files in found.values() for file in files if file != chosen[file.name][1]]
    notes = {
        "Other nodes have their own {}. This is the lowest rank's, and --rank chooses another.": others,
        "Not fetched, since the notebook's own is newer: {}. Rename that first.": [
            file for file, age in ages.items() if age == "newer"
        ],
        "Not fetched, since the ranks are still writing them: {}. Try again.": copier.changed,
    }
    replaced = sum(ages[file] == "older" for file in copier.copied)
    said = f"Fetched {count(len(copier.copied), 'file')} ({format_bytes(copier.size)}) into {folder}"
    said += f", in place of {count(replaced, 'older one')}." if replaced else "."
    frontend.say(messages.printable(said if wanted or "same" not in ages.values() else f"{path} is here already."))
    for note, files in notes.items():
        if files:
            names = some(sorted({os.fsdecode(file.name) for file in files}))
            frontend.say(messages.printable(note.format(names)), "stderr")
    here = [*copier.copied, *(file for file, age in ages.items() if age == "same")]
    return sorted(node_copies.target(folder, file) for file in here)


def _age(path: Path, file: NodeFile) -> str:
    """Of the notebook's own, against the node's. A file system may keep only whole seconds."""
    if not path.exists():
        return "absent"
    status = path.stat()
    if status.st_size == file.size and status.st_mtime_ns in (file.modified, file.modified // 10**9 * 10**9):
        return "same"
    return "newer" if status.st_mtime_ns > file.modified else "older"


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
