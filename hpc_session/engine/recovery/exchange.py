"""How the ranks decide something together during a recovery.

It goes through the store, and not through a collective. So it takes no GPU memory, costs one message for each rank,
and can't pair with the collectives of a thread that the user has left running.
"""

import pickle
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from hpc_session.engine import torch_private

Report = TypeVar("Report")
Decision = TypeVar("Decision")


class Exchange:
    def __init__(self) -> None:
        self._turn = 0

    def decide(self, report: Report, rule: Callable[[list[Report]], Decision]) -> Decision:
        """Rank 0 applies the rule to all ranks' reports, and every rank gets the result."""
        store, rank = torch_private.default_store(), dist.get_rank()
        self._turn += 1
        keys = [f"exchange/{self._turn}/{number}" for number in range(dist.get_world_size())]
        if rank:
            store.set(keys[rank], pickle.dumps(report))
            decision: Decision = pickle.loads(store.get(keys[0]))
            return decision
        others = store.multi_get(keys[1:]) if keys[1:] else []
        decision = rule([report, *map(pickle.loads, others)])
        store.set(keys[0], pickle.dumps(decision))
        for key in (*keys[1:], f"exchange/{self._turn - 1}/0"):
            store.delete_key(key)
        return decision
