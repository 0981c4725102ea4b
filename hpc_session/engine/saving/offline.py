"""`hpc_session.load`: a save's variables, without a session."""

import os
import sys
from typing import Any

import torch

from hpc_session.engine.saving.folder import Folder
from hpc_session.engine.saving.makers import World
from hpc_session.engine.saving.restorer import Hooks, Restorer
from hpc_session.errors import HpcSessionError
from hpc_session.protocol.save_link import Location
from hpc_session.storage import saves
from hpc_session.util.wording import name_ranks


def load(folder: str | os.PathLike[str], *, rank: int = 0, trust: bool = False) -> dict[str, Any]:
    """A rank's variables, on the CPU. Models are whole and unwrapped. Another user's save needs `trust`."""
    found = saves.with_base(saves.locate(folder), trust)
    if rank not in range(size := found[0].manifest.world_size):
        raise HpcSessionError(f"There is no rank {rank!r:.20} in this save. It has {name_ranks(range(size))}.", "usage")
    world = World(torch.device("cpu"), rank, size, is_offline=True)
    # The saved functions read their globals from here.
    given = {"__name__": "__main__", "torch": torch, "dist": torch.distributed, "rank": rank, "world_size": size}
    namespace = given | {"local_rank": 0, "device": world.device, "DDP": torch.nn.parallel.DistributedDataParallel}
    before = {*namespace, "__builtins__"}
    restorer = Restorer([Folder(Location(str(save.folder), "")) for save in found], namespace, world, Hooks())
    for remark in restorer.restore():
        print(remark.text, file=sys.stderr)
    if doubt := found[0].manifest.doubt:
        print(f"This save's training state may be wrong: {doubt}.", file=sys.stderr)
    return {name: value for name, value in namespace.items() if name in restorer.values or name not in before}
