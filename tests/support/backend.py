"""What a test's ranks compute on: CPUs over gloo, or pretend or real GPUs over NCCL."""

import subprocess
import sys
from functools import cached_property

from fake_gpus import FakeGpus, build_all

PRETEND_MIB = 1536


class Backend:
    def __init__(self, gpus):
        """`gpus` is None, "pretend" or "real"."""
        self.gpus, self.on_gpu = gpus, gpus is not None
        self.name, self.unit = ("nccl", "GPU") if self.on_gpu else ("gloo", "CPU rank")
        self._library = None

    @cached_property
    def size(self):
        """How many ranks a module's shared session has: four, where they fit. Two share a single GPU."""
        return 2 if self.devices == 1 else self.devices

    @cached_property
    def devices(self):
        if self.gpus != "real":
            return 4
        count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
        return min(4, int(subprocess.run(count, capture_output=True, check=True, timeout=120).stdout))

    def prepare(self):
        if self.gpus == "pretend":
            self._library = build_all()

    def equip(self, place):
        """Gives this host and the Slurm lab's nodes four pretend GPUs each, if those are in use."""
        if self.on_gpu:  # transformers would download compiled kernels, which need a real GPU and a network
            place.env["USE_HUB_KERNELS"] = "NO"
        if self.gpus == "pretend":
            place.gpus = self.pretend_gpus(place.folder)
            place.env |= place.gpus.env
            place.env.pop("CUDA_VISIBLE_DEVICES", None)
        return place

    def pretend_gpus(self, folder):
        gpus = FakeGpus(self._library, folder) if self.gpus == "pretend" else None
        for host in (None, "gpu01", "gpu02") if gpus else ():
            gpus.set(*[{"used": 0, "total": PRETEND_MIB}] * 4, host=host)
        return gpus

    def start(self, ranks=None):
        """The magic that starts so many ranks on this machine, or as many as fit."""
        ranks = min(ranks or self.size, self.size)
        if ranks > self.devices:
            return f"%hpc_ddp start --scheduler local --gpus 1 --ranks-per-gpu {ranks}"
        return f"%hpc_ddp start {f'--scheduler local --gpus {ranks}' if self.on_gpu else f'--cpu-ranks {ranks}'}"

    @property
    def start_on_cluster(self):
        return "%hpc_ddp start" if self.on_gpu else "%hpc_ddp start --device cpu"

    def device(self, local_rank):
        return f"cuda:{local_rank % self.devices}" if self.on_gpu else "cpu"
