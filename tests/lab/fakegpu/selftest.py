"""Checks the stand-ins with plain torch: `fakegpu 2 python selftest.py`."""

import ctypes
import os
import sys
import tempfile
import threading
import time
import warnings

import torch
import torch.distributed as dist


def raises(text, action):
    try:
        action()
    except RuntimeError as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"expected {text!r}")


def collectives(rank, size, device):
    x, total = torch.full([size], rank + 1.0, device=device), size * (size + 1) / 2
    out = torch.empty_like(x)
    dist.all_gather_into_tensor(out, x[:1])
    assert out.sum() == total
    dist.all_to_all_single(out, x)
    assert out.sum() == total
    dist.reduce_scatter_tensor(out[:1], x)
    assert out[0] == total
    ring = [dist.P2POp(dist.isend, x, (rank + 1) % size), dist.P2POp(dist.irecv, out, (rank - 1) % size)]
    [work.wait() for work in dist.batch_isend_irecv(ring)]
    assert out[0] == (rank - 1) % size + 1
    free = torch.cuda.mem_get_info()[0]
    pair = dist.new_group([0, 1])
    assert (torch.cuda.mem_get_info()[0] < free) == (rank < 2)
    if rank < 2:
        dist.all_reduce(x, group=pair)
        assert x[0] == 3


def training(rank, size, device):
    """DDP, behind a busy stream, must agree with the CPU."""
    nn = torch.nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3, bias=False))
    data, labels = torch.randn(size, 4, 1, 4, 4), torch.randint(3, [size, 4])
    for x, y in zip(data, labels, strict=True):
        (nn.functional.cross_entropy(model(x), y) / size).backward()
    expected = model[0].weight.grad.clone()
    model.zero_grad()
    ddp = nn.parallel.DistributedDataParallel(model.to(device))
    x, y = data[rank].to(device), labels[rank].to(device)
    torch.cuda._sleep(10**9)
    nn.functional.cross_entropy(ddp(x), y).backward()
    torch.testing.assert_close(model[0].weight.grad.cpu(), expected)
    torch.optim.AdamW(model.parameters()).step()


def failures(rank, size, device):
    raises("out of memory", lambda: torch.empty(1 << 40, device=device))
    raises("same device", lambda: torch.ones(2, device=device) + torch.ones(2))
    raises("same device", lambda: torch._foreach_lerp_([torch.zeros(2)], [torch.ones(2, device=device)], 0.5))
    torch.cuda._sleep(2 * 10**9)  # a first launch waits for this with the context's lock, and so then does a query
    threading.Thread(target=lambda: (torch.cuda.set_device(device), ctypes.CDLL(None).fakegpu_load(b"new"))).start()
    asked = time.monotonic()
    while not torch.cuda.current_stream().query():
        asked = time.monotonic()
    assert time.monotonic() - asked > 0.3
    if (child := os.fork()) == 0:
        os._exit(ctypes.CDLL(None).cudaSetDevice(0))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3  # cudaErrorInitializationError
    if rank == 0:  # alone in a collective: it blocks at .item(), and no earlier, until the abort leaves garbage
        x = torch.ones(1, device=device)
        dist.all_reduce(x)
        x = (x * 2).sum()
        assert not torch.cuda.current_stream().query()
        began = time.monotonic()
        abort = threading.Timer(1, lambda: (torch.cuda.set_device(device), dist.group.WORLD.abort()))
        abort.start()
        assert x.item() > 20 and time.monotonic() - began >= 1
        abort.join()
    raises("device-side assert", lambda: torch.ones(1, device=device)[torch.tensor([9], device=device)].item())
    raises("device-side assert", torch.cuda.current_stream().query)


def main(rank, size, store):
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", f"file://{store}/store", rank=rank, world_size=size, device_id=device)
    for check in (collectives, training, failures):
        check(rank, size, device)
        print(f"rank {rank}: {check.__name__} ok")
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"  # or the watchdog may end a rank at the device-side assert
    warnings.simplefilter("ignore", FutureWarning)
    with tempfile.TemporaryDirectory() as store:
        size = torch.cuda.device_count()
        torch.multiprocessing.start_processes(main, (size, store), size, start_method="fork")
