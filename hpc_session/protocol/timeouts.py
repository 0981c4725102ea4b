"""The long timeouts that several processes must agree on."""

import os

TO_ABORT = 60  # NCCL's communicators
TO_PEEK = 10
LONGEST_PROFILE = 600
LONGEST_TRACE, MOST_TRACED_STEPS = 10, 50  # torch keeps every event in memory, and sorts them under Python's lock


def long(seconds: float) -> float:
    """A timeout that tests may shorten, by a factor in the environment."""
    return seconds * float(os.environ.get("HPC_DDP_TESTS_TIMEOUT_FACTOR", "1"))


TO_EXIT = long(30)  # for a rank's exit handlers
SAVE_STALL = long(120)  # a save that gets nowhere for so long is given up
TO_PICKLE = long(20)  # and so is one variable


def to_connect(ranks: int) -> float:
    return 120 + ranks / 2
