"""Compares the hosts' clocks through the rendezvous store, as NTP does: by the quickest of a few round trips."""

import time
from datetime import timedelta

import torch.distributed as dist

from hpc_session.engine.groups import rendezvous
from hpc_session.protocol import messages

_ROUNDS = 12
_PATIENCE = timedelta(seconds=20)


def compare(spec: messages.EngineSpec, ranks: list[int], token: str) -> int:
    """Returns how many nanoseconds this rank's clock is ahead of the first of `ranks`. All of these must call it."""
    store = dist.PrefixStore(f"{spec.prefix}/clocks/{token}", rendezvous.connect(spec.store, _PATIENCE))
    if spec.rank == ranks[0]:
        for key in (f"{other}/{turn}" for other in ranks[1:] for turn in range(_ROUNDS)):
            store.get(f"asked/{key}")
            store.set(f"told/{key}", str(time.time_ns()))
        return 0
    trips = []
    for turn in range(_ROUNDS):
        left = time.time_ns()
        store.set(f"asked/{spec.rank}/{turn}", "")
        theirs = int(store.get(f"told/{spec.rank}/{turn}"))
        back = time.time_ns()
        trips.append((back - left, (left + back) // 2 - theirs))
    return min(trips)[1]
