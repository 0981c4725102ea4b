"""Refuses the calls that would disturb a cell's training, while the user looks at a rank."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_COLLECTIVE = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|(monitored_)?barrier|i?send|i?recv|batch_isend"
    r"|shard_dim_alltoall|(new|split|init_process|destroy_process)_(sub)?group)"
)
_COLLECTIVES_IN = ("distributed/distributed_c10d.py", "distributed/_functional_collectives.py")
_TRAINING = {
    ("nn/modules/module.py", torch.nn.Module.__call__.__name__): "model",
    ("nn/parallel/distributed.py", "forward"): "DDP",
    ("autograd/__init__.py", "backward"): "backward",
    ("optim/optimizer.py", "wrapper"): "optimizer",
}


class CallRefused(BaseException):
    """Not an Exception, which the user's function might catch and then go on."""


@contextlib.contextmanager
def refusing(reasons: Mapping[str, str]) -> Iterator[None]:
    """In this thread. `reasons` has the words for each kind of call that is refused."""

    def check(frame: FrameType, event: str, function: Any) -> None:
        if (kind := _kind_of(frame, event, function)) in reasons:
            raise CallRefused(reasons[kind])

    sys.setprofile(check)
    try:
        yield
    finally:
        sys.setprofile(None)


def _kind_of(frame: FrameType, event: str, function: Any) -> str:
    if event == "call":
        file, name = frame.f_code.co_filename.removeprefix(_TORCH), frame.f_code.co_name
        return "collective" if file in _COLLECTIVES_IN and _COLLECTIVE.match(name) else _TRAINING.get((file, name), "")
    is_collective = event == "c_call" and "c10d" in str(function.__module__) and _COLLECTIVE.match(function.__name__)
    return "collective" if is_collective else ""
