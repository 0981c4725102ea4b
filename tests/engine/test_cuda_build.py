"""What a CUDA build of torch can show of the NCCL path, even without a GPU."""

import mmap
from pathlib import Path

import pytest
import torch

from hpc_session.engine import main

pytestmark = pytest.mark.gpu


def test_torch_knows_the_variables_that_ranks_set():
    words = [name for name in main._REQUIRED if name.startswith("TORCH")]
    for name in ("libtorch_cuda.so", "libtorch_cpu.so"):
        with Path(torch.__file__).with_name("lib").joinpath(name).open("rb") as file:
            library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        words = [word for word in words if library.find(word.encode()) < 0]
    assert words == []


@pytest.mark.pretend
@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="needs a machine without a driver")
def test_gpus_that_cuda_cannot_use_fail_the_start(place, gpus):
    gpus.set(0, 0)
    error = place.kernel().fails("%hpc_ddp start --gpus 2")
    assert all(text in error for text in ("could not start", "driver", "hpc-ddp doctor"))
    assert "--interface" not in error
