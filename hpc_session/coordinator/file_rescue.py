"""Before a job's nodes are given back: copies the files that would go with them into the notebook's folder."""

import itertools
import os
import queue
import time
from collections.abc import Callable
from pathlib import Path

from hpc_session.coordinator.core import events
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import client_link, file_link, messages
from hpc_session.protocol.file_link import NodeFile
from hpc_session.protocol.outcomes import Remark
from hpc_session.transport import node_copies
from hpc_session.util.units import format_bytes
from hpc_session.util.wording import count, some

PEER = b"rescue"  # it asks as a client does


class FileRescue:
    def __init__(self, cwd: str, post: Callable[[events.Event], None]) -> None:
        self._cwd, self._post = cwd, post
        self.replies: queue.SimpleQueue[messages.Message] = queue.SimpleQueue()
        self._requests = itertools.count()

    def _ask(self, question: client_link.AskNodes) -> client_link.Answers:
        self._post(events.Requested(PEER, str(next(self._requests)).encode(), question))
        if not isinstance(reply := self.replies.get(), client_link.Answers):
            raise HpcSessionError("The nodes can't be asked any more.", "ended")
        return reply

    def run(self, order: events.CopyFiles) -> None:
        """Into a new folder, so that nothing is replaced. The newest go first, and half of the free space stays."""
        folder, deadline = Path(self._cwd, file_link.RESCUED + order.job_id), time.monotonic() + order.seconds
        asker, problems, found = node_copies.NodeAsker(order.hosts, self._ask), list[str](), {}

        def on_progress(_: int) -> None:
            if time.monotonic() > deadline:
                raise HpcSessionError("The time was up (--end-margin).", "timeout")

        for node in order.nodes:
            try:
                found[node] = asker.one(file_link.ListFiles(os.fsencode(self._cwd), None), node, list[NodeFile])
            except HpcSessionError as error:
                problems.append(str(error))
        copier, room, names = node_copies.Copier(asker, on_progress), node_copies.free_space(folder) // 2, set()
        first, again = {node: list[NodeFile]() for node in found}, {node: list[NodeFile]() for node in found}
        for node, files in found.items():
            problems += [f"There were over {file_link.MOST_FILES:,}."] * (len(files) > file_link.MOST_FILES)
            for file in sorted(files, key=lambda file: -file.modified):
                if file.size <= room:
                    (again if file.name in names else first)[node].append(file)
                    names.add(file.name)
                    room -= file.size
                else:
                    problems.append("They would have taken over half of the free space.")
        copies = [(node, files, folder, None) for node, files in first.items()]
        for copy in [*copies, *((node, files, folder / f"node-{node}", folder) for node, files in again.items())]:
            try:
                copier.copy(*copy)
            except HpcSessionError as error:
                problems.append(str(error))
        lost = {file for files in found.values() for file in files}.difference(copier.copied)
        self._post(events.FilesCopied(_remarks(copier.copied, lost, problems, folder)))


def _remarks(copied: list[NodeFile], lost: set[NodeFile], problems: list[str], folder: Path) -> list[Remark]:
    remarks = []
    if copied:
        sizes = {file.name: file.size for file in copied}
        text = (
            f"What the ranks wrote ({count(len(sizes), 'file')}, {format_bytes(sum(sizes.values()))}) is in {folder}."
        )
        remarks.append(Remark("files_fetched", messages.printable(text)))
    if lost or problems:
        names = some(sorted({os.fsdecode(file.name) for file in lost})) or "any others"
        why = " ".join(dict.fromkeys(problems)) or "They were still being written."
        remarks.append(Remark("files_lost", messages.printable(f"These files went with the nodes: {names}. {why}")))
    return remarks
