"""A few elements of each parameter, cheap enough to take at every step, and taken without waiting for the GPU."""

import zlib
from collections import defaultdict
from typing import Any

import torch

_ELEMENTS = 4  # of each parameter
_MOST_PARAMETERS = 256  # of more, each turn takes another share
_STRIDE = 1_000_003  # a prime, so that the turns wander over the whole of a parameter


class Fingerprint:
    def __init__(self, parameters: list[Any], turn: int, may_wait: bool = False) -> None:
        """Equal parameters give equal fingerprints in the same turn. One that may wait needs no GPU memory."""
        shares = len(parameters) // _MOST_PARAMETERS + 1
        pieces = defaultdict(list)
        with torch.no_grad():
            for parameter in parameters[turn % shares :: shares]:
                piece = _piece(parameter, turn)
                pieces[parameter.dtype, parameter.device].append(piece.cpu() if may_wait else piece)
            self._copies = [torch.cat(alike).to("cpu", non_blocking=True) for alike in pieces.values()]
        gpus = {device for _, device in pieces if device.type == "cuda"}
        self._events = [torch.cuda.current_stream(device).record_event() for device in gpus]

    @property
    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def read(self) -> int:
        """Waits for the GPU, unless it has arrived."""
        for event in self._events:
            event.synchronize()
        return zlib.crc32(b"".join(copy.view(torch.uint8).numpy().tobytes() for copy in self._copies))


def _piece(parameter: Any, turn: int) -> Any:
    size = parameter.numel()
    length = min(size, _ELEMENTS)
    return parameter.as_strided((length,), (1,), parameter.storage_offset() + turn * _STRIDE % (size - length + 1))
