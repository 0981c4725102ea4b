"""Records what torch's flight recorder says on NCCL, with plain torch on two GPUs.

    tests/lab/fakegpu/fakegpu 2 .venv-cuda/bin/python tests/lab/record_nccl.py tests/data/nccl-records.json

Each scene starts in a new group. It is recorded from another thread, once it has come to rest, and then aborted.
A second argument gives it more seconds for that than one.
"""

import contextlib
import importlib
import json
import os
import pickle
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

REST = int(sys.argv[2]) if sys.argv[2:] else 1
SCENES = {
    "in step": "dist.all_reduce(x); dist.broadcast(x, 0); dist.barrier()",
    "skipped": "dist.all_reduce(x)\nif rank == 0: dist.all_reduce(x); dist.broadcast(x, 0)",
    "different": "dist.all_reduce(x); dist.broadcast(x, 0) if rank else dist.all_reduce(x)",
    "different sizes": "dist.all_reduce(x); dist.all_reduce(x.repeat(1 + rank))",
    "slow gpu": "dist.all_reduce(x); torch.cuda._sleep(4 * 10**9 * REST * rank); dist.all_reduce(x)",
    "first collective": "if rank == 0: dist.all_reduce(x)",
    "first recv": "dist.all_reduce(x)\nif rank == 0: dist.recv(x, 1)",
    "numbers coincide": "dist.all_reduce(x)\nfor _ in range(2): pair(x)\nif rank == 0: dist.all_reduce(x)",
    "batch": "dist.all_reduce(x); ring(x)",
    "unmatched batch": "ring(x)\nif rank == 0: ring(x)",
    "uneven all_gather": "dist.all_gather([x.repeat(1), x.repeat(2)], x.repeat(1 + rank))",
    "refused": "dist.all_reduce(x)\nwith suppress(Exception): dist.all_reduce(x.int(), dist.ReduceOp.BAND)",
    "network error": "dist.all_reduce(x); x.sum().item()\nif rank == 0: fail_network()\ndist.all_reduce(x)",
}
SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_TIMING": "1",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_FR_BUFFER_SIZE": "2000",
    "NCCL_RUNTIME_CONNECT": "1",
}


def pair(x):
    dist.recv(x, 0) if dist.get_rank() else dist.send(x, 1)


def ring(x):
    other = 1 - dist.get_rank()
    dist.batch_isend_irecv([dist.P2POp(dist.isend, x, other), dist.P2POp(dist.irecv, x.clone(), other)])


def fail_network():
    uuid = torch.cuda.get_device_properties(0).uuid
    Path(os.environ["FAKEGPU_DIR"], f"network-error.GPU-{uuid}").touch()


def play(code, rank):
    torch.cuda.set_device(rank)
    with contextlib.suppress(dist.DistBackendError):  # the abort frees it
        exec(code, globals() | {"rank": rank, "x": torch.ones(4, device=rank), "suppress": contextlib.suppress})


def record(name, rank, store):
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2, device_id=torch.device("cuda", rank))
    player = threading.Thread(target=play, args=(SCENES[name], rank))
    player.start()
    time.sleep(REST)  # coming to rest has no sign but the record itself
    dump = pickle.loads(torch._C._distributed_c10d._dump_nccl_trace(True, False, False))
    group = str(list(SCENES).index(name))
    entries = [entry for entry in dump["entries"] if str(entry["pg_id"]) == group]
    result = {"entries": entries, "status": dump["pg_status"].get(group), "blocked": player.is_alive()}
    store.set(f"recorded/{rank}", "yes")
    store.wait([f"recorded/{1 - rank}"])
    dist.group.WORLD.abort()
    player.join()
    dist.destroy_process_group()
    return result


def main(rank, folder):
    torch.cuda.set_device(rank)
    store = dist.FileStore(f"{folder}/store")
    scenes = {name: record(name, rank, dist.PrefixStore(name, store)) for name in SCENES}
    Path(folder, str(rank)).write_text(json.dumps(scenes))


if __name__ == "__main__":
    os.environ.update(SETTINGS)
    importlib.import_module("torch._inductor.codecache")  # or the watchdog does, for seconds, at its first error
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(main, (folder,), 2, start_method="fork")
        ranks = [json.loads(Path(folder, str(rank)).read_text()) for rank in range(2)]
    lines = [f"{json.dumps(name)}: {json.dumps([scenes[name] for scenes in ranks])}" for name in SCENES]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join([f'"torch": "{torch.__version__}"', *lines]) + "\n}\n")
