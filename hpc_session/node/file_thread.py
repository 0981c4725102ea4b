"""The thread on which an agent works with files, since a disk may be slow. It also notices the ranks' first ones."""

import itertools
import os
import queue
import socket
import threading
import time
import traceback

from hpc_session.errors import HpcSessionError
from hpc_session.node.node_files import NodeFiles
from hpc_session.protocol import agent_link, messages, rank_link

_LOOK_EVERY = 1.0
_MOST_NAMED = 3


class FileThread(threading.Thread):
    def __init__(self, files: NodeFiles) -> None:
        super().__init__(daemon=True)
        self.queries: queue.SimpleQueue[agent_link.FileQuery] = queue.SimpleQueue()
        self.wake, self._waker = socket.socketpair()  # readable while there is something to take
        self._results: queue.SimpleQueue[agent_link.FromAgent] = queue.SimpleQueue()
        self._files, self._has_told = files, False

    def take(self) -> agent_link.FromAgent:
        self.wake.recv(1)
        return self._results.get()

    def run(self) -> None:
        pause = _LOOK_EVERY
        while True:
            try:
                self._answer(self.queries.get(timeout=None if self._has_told or not self._files.ephemeral else pause))
            except queue.Empty:
                began = time.monotonic()
                self._look()
                pause = max(_LOOK_EVERY, 100 * (time.monotonic() - began))

    def _give(self, message: agent_link.FromAgent) -> None:
        self._results.put(message)
        self._waker.send(b".")

    def _answer(self, query: agent_link.FileQuery) -> None:
        try:
            answer = rank_link.Answer(query.number, self._files.answer(query.question))
        except Exception as error:
            if not isinstance(error, HpcSessionError | OSError):
                traceback.print_exc()
            answer = rank_link.Answer(query.number, error=messages.printable(f"{error!s:.500}"), kind="file")
        self._give(agent_link.FileAnswer(query.node, answer))

    def _look(self) -> None:
        if found := list(itertools.islice(self._files.unfetched(self._files.cwd), _MOST_NAMED)):
            self._has_told = True
            self._give(agent_link.FilesWritten([messages.printable(os.fsdecode(file.name)) for file in found]))
