"""Tells what a stop itself raises from the errors of the user's code after it, such as a failed save."""

import asyncio
import bdb
import re

import torch.distributed as dist

from hpc_session.engine import frames
from hpc_session.engine.interrupts.injector import Aborted


def _summary(error: BaseException) -> str:
    return frames.describe_error(error)[1] if isinstance(error, RuntimeError) else ""


def is_the_stop(error: BaseException) -> bool:
    if isinstance(error, SystemExit):  # Lightning's handler exits with a number. A text is a message for the user
        return not isinstance(error.code, str)
    if isinstance(error, KeyboardInterrupt | Aborted | asyncio.CancelledError | bdb.BdbQuit):
        return True
    # Wrapped by torch, or from a worker that got the signal too.
    return bool(re.search("KeyboardInterrupt|Aborted|DataLoader worker", _summary(error)))


def is_from_a_collective(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or bool(re.search("gloo|NCCL", _summary(error)))


def unfinished_handler(error: BaseException) -> str:
    where = frames.describe_error(error)[1].partition(":")[0].partition(" at ")[2]
    return (
        f"After the stop, the collective at {where or 'its end'} failed, since the group had to be broken to free "
        "waiting ranks. The rest of the cell did not run here. If it saves something, do that in a new cell.\n"
    )
