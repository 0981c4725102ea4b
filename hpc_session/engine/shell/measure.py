"""The loads and measurements behind `%hpc_ddp check`. They leave the user's variables and random state alone."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hpc_session.engine.groups.group import Group

_SMALL, _LARGE = 8 << 20, 256 << 20
_FABRIC_DEVICES = Path("/sys/class/infiniband")
_FAST = 10**9  # bytes per second


def _rate(group: Group, step: Callable[[], object], rounds: int) -> float:
    """Steps per second."""
    began = time.perf_counter()
    for _ in range(rounds):
        step()
    if group.device.type == "cuda":
        torch.cuda.synchronize(group.device)
    return rounds / (time.perf_counter() - began)


def load(group: Group, seconds: float) -> float:
    """Multiplies matrices for so long. Returns floating-point operations per second."""
    size = 4096 if group.device.type == "cuda" else 384
    generator = torch.Generator(group.device).manual_seed(0)
    matrix = torch.rand(size, size, generator=generator, device=group.device, dtype=torch.float32)
    rates, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        rates.append(_rate(group, lambda: matrix @ matrix, 4))
    return 2 * size**3 * sorted(rates)[len(rates) // 2]


def _all_reduce_speed(group: Group, handle: Any, size: int) -> float:
    data = torch.zeros(size // 4, device=group.device, dtype=torch.float32)
    _rate(group, lambda: dist.all_reduce(data, group=handle), 2)
    return size * _rate(group, lambda: dist.all_reduce(data, group=handle), 5)


def bandwidth(group: Group, teams: list[list[int]]) -> float | None:
    """all_reduce's bus bandwidth in this rank's team, in bytes per second, as nccl-tests defines it."""
    everyone = len(teams) == 1
    made = [None if everyone else dist.new_group(team) for team in teams]
    team, handle = next((t, h) for t, h in zip(teams, made, strict=True) if group.spec.rank in t)
    try:
        speed = _all_reduce_speed(group, handle, _SMALL)
        # A fast link needs more to show its speed. All ranks must agree on that, so the slowest decides.
        if group.on_gpu and group.reduce(round(speed), 0, dist.ReduceOp.MIN)[0] > _FAST:
            speed = _all_reduce_speed(group, handle, _LARGE)
    finally:
        if handle is not None:
            dist.destroy_process_group(handle)
    return speed * 2 * (len(team) - 1) / len(team) if len(team) > 1 else None


def fabric(group: Group) -> float:
    """The speed of this node's fastest active InfiniBand or RoCE port, in bytes per second, or 0."""
    ports = _FABRIC_DEVICES.glob("*/ports/*") if group.on_gpu else ()
    active = [port for port in ports if "ACTIVE" in (port / "state").read_text()]
    return max((float((port / "rate").read_text().split()[0]) * 1e9 / 8 for port in active), default=0)  # "200 Gb/sec"
