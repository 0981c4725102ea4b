"""The signals that schedulers send to a job. None of them may kill one of the session's processes.

Slurm with cgroups signals only the first process of each task. PBS, LSF and Slurm without cgroups signal every process.
So the scripts pass a signal on, and the agent sees to it that each rank gets it once.
"""

from hpc_session.protocol import rank_link

ENDINGS = ("SIGTERM", "SIGINT", "SIGHUP")
WARNINGS = ("SIGUSR1", "SIGUSR2", "SIGXCPU")
ALL = (*ENDINGS, *WARNINGS)
TIME_IS_UP = "SIGALRM"  # from Flux. Only scripts and agents take it for SIGTERM, since programs use it themselves
ECHO = 3.0  # seconds within which the same signal may come again by another way


def for_ranks(name: str) -> rank_link.Signal:
    """Programs expect SIGTERM before their end, whichever signal the scheduler uses."""
    return rank_link.Signal("SIGTERM", is_final=True) if name in ENDINGS else rank_link.Signal(name)
