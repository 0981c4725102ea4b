"""A few elements of each parameter, cheap enough to take at every step, and taken without waiting for the GPU."""

import zlib
from collections import defaultdict
from typing import Any

import torch

from hpc_session.engine.compat import gil

_ELEMENTS = 4  # of each parameter
_MOST_PARAMETERS = 256  # of more, each turn takes another share
_STRIDE = 1_000_003  # a prime, so that the turns wander over the whole of a parameter


class PendingFingerprint:
    def __init__(self, samples: list[Any]) -> None:
        self._copies = [sample.to("cpu", non_blocking=True) for sample in samples]
        gpus = {sample.device for sample in samples if sample.is_cuda}
        self._events = [torch.cuda.current_stream(device).record_event() for device in gpus]

    @property
    def has_arrived(self) -> bool:
        return all(map(gil.has_passed, self._events))

    def read(self) -> int:
        """Waits for the GPU, unless it has arrived."""
        for event in self._events:
            event.synchronize()
        return zlib.crc32(b"".join(copy.view(torch.uint8).numpy().tobytes() for copy in self._copies))


class FingerprintSampler:
    """Takes the fingerprints of some parameters. Equal parameters give equal ones in the same turn."""

    def __init__(self, parameters: list[Any]) -> None:
        count = len(parameters) // _MOST_PARAMETERS + 1
        self._shares = [_alike(parameters[first::count]) for first in range(count)]

    def take(self, turn: int, may_wait: bool = False) -> PendingFingerprint:
        """One that may wait needs no GPU memory."""
        samples, place = [], turn * _STRIDE
        with torch.no_grad():
            for alike in self._shares[turn % len(self._shares)]:
                pieces = [p.as_strided(shape, (1,), p.storage_offset() + place % span) for p, shape, span in alike]
                samples.append(torch.cat([piece.cpu() for piece in pieces] if may_wait else pieces))
        return PendingFingerprint(samples)


def _alike(parameters: list[Any]) -> list[list[tuple[Any, tuple[int], int]]]:
    """Those that can be joined, each with its piece's shape, and the number of places where that may begin."""
    kinds = defaultdict(list)
    for parameter in parameters:
        if parameter.layout == torch.strided and 0 not in parameter.stride():
            length = min(parameter.numel(), _ELEMENTS)
            kinds[parameter.dtype, parameter.device].append((parameter, (length,), parameter.numel() - length + 1))
    return list(kinds.values())
