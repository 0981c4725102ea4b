"""What a CUDA build of torch can show of the NCCL path, even without a GPU."""

import mmap
from pathlib import Path

import pytest
import torch

from hpc_session.engine import internals, nccl_internals, process

pytestmark = pytest.mark.gpu


def test_recovery_finds_its_private_calls():
    assert internals.missing("nccl") == []
    assert {"entries", "pg_status"} <= internals.flight_record("nccl", entries=True).keys()


def test_an_open_batch_is_closed_in_the_real_nccl_library():
    """This process has no stand-in, and NCCL's batches need no GPU."""
    nccl_internals.find_in_nccl("ncclGroupStart")()
    nccl_internals._open_batches().value = 1
    assert [nccl_internals.close_batches(), nccl_internals.close_batches()] == [True, False]
    assert nccl_internals.find_in_nccl("ncclGroupEnd")() == 5  # invalid usage, since none is open


def test_torch_knows_the_variables_that_ranks_set_and_the_keys_that_they_read():
    words = [*process._REQUIRED, "collective_seq_id", "last_completed_collective", "nccl:all_reduce_barrier", "retired"]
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
