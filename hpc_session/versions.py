"""The versions of torch that the tests have run with."""

import re

NEWEST_TORCH = (2, 14)
REMEDY = "If a cell reports a fault in hpc_session, upgrade hpc_session, or install torch {}.{}.".format(*NEWEST_TORCH)


def untested_torch(version: str) -> str:
    """A sentence about a torch that is newer than any tested, or nothing. A cap would stop users for no reason."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST_TORCH:
        return ""
    return "torch {} is newer than {}.{}, the newest that hpc_session was tested with.".format(version, *NEWEST_TORCH)
