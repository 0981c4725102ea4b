"""What a CUDA build of torch can show of the NCCL path, even without a GPU."""

import mmap
from pathlib import Path

import pytest
import torch

from hpc_session.engine import main, nccl_private, torch_private

pytestmark = pytest.mark.gpu


def test_recovery_finds_its_private_calls():
    assert torch_private.missing("nccl") == []
    assert {"entries", "pg_status"} <= torch_private.flight_dump("nccl", entries=True).keys()


def test_an_open_batch_is_closed_in_the_real_nccl_library():
    """This process has no stand-in, and NCCL's batches need no GPU."""
    nccl_private.find_in_nccl("ncclGroupStart")()
    nccl_private._open_batches().value = 1
    assert [nccl_private.close_batches(), nccl_private.close_batches()] == [True, False]
    assert nccl_private.find_in_nccl("ncclGroupEnd")() == 5  # invalid usage, since none is open


def test_torch_knows_the_variables_that_ranks_set_and_the_keys_that_they_read():
    words = [*main._REQUIRED, "collective_seq_id", "last_completed_collective", "nccl:all_reduce_barrier", "retired"]
    words.remove("TORCH_DIST_USE_NCCL2")  # Python reads it, from torch 2.14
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
