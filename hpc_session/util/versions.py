"""What is known of the versions of torch and NCCL."""

import re

NEWEST_TORCH = (2, 16)
REMEDY = "If that matters, upgrade hpc_session, or install torch {}.{}.".format(*NEWEST_TORCH)


def release(version: str, length: int = 2) -> tuple[int, ...]:
    """Its first numbers, so that a pre-release such as NVIDIA's 2.14.0a0+nv counts as 2.14."""
    return tuple(map(int, re.findall(r"\d+", version)[:length]))


def untested_torch(version: str) -> str:
    """A sentence about a torch that is newer than any tested, or nothing. A cap would stop users for no reason."""
    if release(version) <= NEWEST_TORCH:
        return ""
    return "torch {} is newer than {}.{}, the newest that hpc_session was tested with.".format(version, *NEWEST_TORCH)


def nccl_flaw(version: str) -> str:
    """What is wrong with this NCCL's abort, and the remedy; or nothing. Both are from NVIDIA's resiliency extension."""
    if release(version) < (2, 26):
        return (
            "is slow to abort, so recovering from a failed cell may need a restart. torch 2.7 and later come with NCCL "
            "2.26 or newer."
        )
    if (2, 28, 3) <= release(version, 3) <= (2, 28, 8):
        return (
            "can crash the ranks when they recover from a failed cell, which loses their variables. torch 2.11 and "
            "later come with NCCL 2.28.9 or newer."
        )
    return ""
