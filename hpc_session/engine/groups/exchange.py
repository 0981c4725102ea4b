"""How the ranks decide something together during a recovery.

It goes through the store, and not through a collective. So it takes no GPU memory, costs one message for each rank,
and can't pair with the collectives of a thread that the user has left running.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from msgspec import msgpack

from hpc_session.engine.groups.group import Group

Report = TypeVar("Report")
Decision = TypeVar("Decision")


class Exchange:
    def __init__(self, group: Group) -> None:
        self._group, self._turn = group, 0

    def decide(self, report: Report, rule: Callable[[list[Report]], Decision], types: tuple[Any, Any]) -> Decision:
        """Rank 0 applies the rule to all ranks' reports, and every rank gets the result.

        `types` are those of a report and of the result. Anyone who reaches the store can write to it, so no pickle.
        """
        store, rank = self._group.store, dist.get_rank()
        self._turn += 1
        keys = [f"exchange/{self._turn}/{number}" for number in range(dist.get_world_size())]
        if rank:
            store.set(keys[rank], msgpack.encode(report))
            decision: Decision = msgpack.decode(store.get(keys[0]), type=types[1])
            return decision
        others = store.multi_get(keys[1:]) if keys[1:] else []
        decision = rule([report, *(msgpack.decode(other, type=types[0]) for other in others)])
        store.set(keys[0], msgpack.encode(decision))
        for key in (*keys[1:], f"exchange/{self._turn - 1}/0"):
            store.delete_key(key)
        return decision
