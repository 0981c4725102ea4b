"""Before a job's nodes are given back: copies the files that would go with them into the notebook's folder."""

import itertools
import os
import queue
from collections.abc import Callable
from pathlib import Path

from hpc_session.coordinator.core import events
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import client_link, file_link, messages
from hpc_session.protocol.file_link import NodeFile
from hpc_session.protocol.outcomes import Remark
from hpc_session.transport import node_copies
from hpc_session.util.wording import some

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
        asker, problems, found = node_copies.NodeAsker(order.hosts, self._ask), list[str](), []
        for node in order.nodes:
            try:
                files = asker.one(file_link.ListFiles(os.fsencode(self._cwd), None), node, list[NodeFile])
                problems += [f"There were over {file_link.MOST_FILES:,}."] * (len(files) > file_link.MOST_FILES)
                found += [(node, file) for file in files]
            except HpcSessionError:
                problems.append(f"{order.hosts[node]} did not answer, so all that was only there is gone.")
        folder, copier = node_copies.rescue_folder(self._cwd, order.job_id), node_copies.Copier(asker)
        first = {file.name: node for node, file in reversed(found)}  # the other nodes' go into folders of their own
        room, chosen = node_copies.free_space(folder) // 2, []
        for node, file in sorted(found, key=lambda each: (first[each[1].name] != each[0], -each[1].modified)):
            if file.size <= room:
                chosen.append((node, first[file.name] == node, file))
                room -= file.size
            else:
                problems.append("They would have taken over half of the free space.")
        for (node, is_first), run in itertools.groupby(chosen, key=lambda each: each[:2]):
            try:
                own = (folder, None) if is_first else (folder / f"node-{node}", folder)
                copier.copy(node, [file for _, _, file in run], *own)
            except HpcSessionError as error:
                problems.append(str(error))
        lost = {file for _, file in found}.difference(copier.copied)
        self._post(events.FilesCopied(_remarks(copier.copied, lost, problems, folder)))


def _remarks(copied: list[NodeFile], lost: set[NodeFile], problems: list[str], folder: Path) -> list[Remark]:
    remarks = []
    if copied:
        sizes = {file.name: file.size for file in copied}
        text = f"What the ranks wrote ({node_copies.describe(len(sizes), sum(sizes.values()))}) is in {folder}."
        remarks.append(Remark("files_fetched", messages.printable(text)))
    if lost or problems:
        names = some(sorted({os.fsdecode(file.name) for file in lost}))
        why = " ".join(dict.fromkeys(problems)) or "They were still being written."
        text = f"These files went with the nodes: {names}. {why}" if names else why
        remarks.append(Remark("files_lost", messages.printable(text)))
    return remarks
