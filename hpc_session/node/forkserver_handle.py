"""The agent's end of the process that imports torch once and forks the ranks."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence

from hpc_session import __version__
from hpc_session.protocol import environment, forkserver_link, messages
from hpc_session.settings import env_sync
from hpc_session.settings.env_sync import BINDINGS
from hpc_session.transport.channel import Channel
from hpc_session.util.processes import descendants, kill, kill_tree

# As under torchrun, or each loader worker's NumPy takes a rank's share.
_ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}


class ForkserverHandle:
    def __init__(self, threads: int, chosen: Collection[str]) -> None:
        """`chosen`: the variables that the user has given by --env."""
        ours, theirs = socket.socketpair()
        inherited = {name: value for name, value in os.environ.items() if name in chosen or name not in BINDINGS}
        # Thread pools are sized when their library loads, which is before the ranks are known.
        self._defaults = env_sync.DEFAULTS | ({} if "OMP_NUM_THREADS" in chosen else _ONE_BLAS_THREAD)
        self._env = inherited | {"OMP_NUM_THREADS": str(threads)}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hpc_session.engine.forkserver", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=self._defaults | self._env,
                process_group=0,  # no session of its own, since PBS knows a job's processes by that
            )
        self.channel = Channel(ours, forkserver_link.FromForkserver)
        self.is_lost = False
        self.followed: list[str] = []
        self.unanswered = 0  # refreshes

    def refresh(self, changes: Mapping[str, environment.Variable]) -> None:
        """So that the next ranks have the notebook's variables, and the packages that are installed now."""
        env, self.followed = env_sync.follow(self._env, changes)
        self.unanswered += 1
        self._send(
            forkserver_link.Refresh(
                {os.fsencode(k): os.fsencode(v) for k, v in (self._defaults | env).items()}, __version__
            ),
            [],
        )

    def fork(self, request: forkserver_link.Fork, descriptors: Sequence[int]) -> None:
        self._send(request, descriptors)

    def _send(self, request: forkserver_link.ToForkserver, descriptors: Sequence[int]) -> None:
        data = messages.encode(request)
        socket.send_fds(self.channel.socket, [len(data).to_bytes(4)], descriptors)
        self.channel.socket.sendall(data)

    def kill_all_but(self, store: int | None) -> None:
        """What ranks have left behind is the fork server's now, whatever its session or process group."""
        if not self.is_lost:
            kill(*(pid for pid in descendants(self.process.pid) if pid != store))

    def close(self) -> None:
        if self.process.poll() is None:
            kill_tree(self.process.pid)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
