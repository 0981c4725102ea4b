"""Counts a rank's sends and receives, which shows whose other half is missing."""

from collections import Counter, defaultdict
from typing import Any

import torch.distributed as dist

from hpc_session.engine import patches


class Peers:
    def __init__(self) -> None:
        self.calls = 0
        # For tensors on the GPU: by group, and then by the peer's rank in that group.
        self.sent: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self.received: defaultdict[str, Counter[int]] = defaultdict(Counter)

    def watch(self) -> None:
        for name, counts in (("send", self.sent), ("recv", self.received), ("recv_anysource", None)):
            self._count(name, counts)
        patches.wrap(dist, "monitored_barrier", self._count_barrier)

    def _count_barrier(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1  # it is made of sends and receives
        return original(*args, **kwargs)

    def forget(self) -> None:
        self.calls = 0
        self.sent.clear()
        self.received.clear()

    def total(self, group: str) -> int:
        return self.sent[group].total() + self.received[group].total()

    def _count(self, name: str, counts: defaultdict[str, Counter[int]] | None) -> None:
        def call(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
            self.calls += 1
            if counts is None or len(args) < 2 or not args[0][0].is_cuda:
                return original(group, *args, **kwargs)
            counts[group.group_name][args[1]] += 1  # first, since a call that must connect blocks until it is matched
            try:
                return original(group, *args, **kwargs)
            except Exception:
                counts[group.group_name][args[1]] -= 1
                raise

        patches.wrap(dist.ProcessGroup, name, call)
