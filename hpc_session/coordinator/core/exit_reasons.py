"""The words for a session that ends against the wish of its user. Pure.

The first line is the cause, and the second the next step. The end of the logs follows where there are any.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from hpc_session.schedulers.replies import JobEnd
from hpc_session.util.wording import how_it_ended, some

_KILLED = "That usually means too little memory. Start again with a larger --mem, or with fewer ranks."
_FAILED = "If the log names a missing module, package or program, correct --setup or --python, and start again."
_NODE = "Start again. If that node fails again, tell the site's administrators."
_NEXT_STEPS = {
    f"{JobEnd.TIME_LIMIT.value}|it reached its time limit": "To go on, start again. --time asks for longer.",
    JobEnd.PREEMPTED.value: "The scheduler needed its nodes. Start again; another --partition or --qos may be safer.",
    JobEnd.NODE_LOST.value: _NODE,
    r".* got SIG[A-Z]+$": "That is how a scheduler, or the `kill` command, ends a program. To go on, start again.",
    "the job (failed|ended)": "Start again. If this recurs, `%hpc_ddp doctor --probe` says what is in the way.",
}


def with_next_step(reason: str) -> str:
    """For the causes that come from a scheduler's reply or a signal, which have none yet."""
    cause, _, rest = reason.partition("\n")
    step = next((step for pattern, step in _NEXT_STEPS.items() if re.match(pattern, cause)), None)
    return f"{cause}\n{step}\n{rest}".rstrip() if step else reason


def helper_lost(host: str, job: str, status: int) -> str:
    return f"on {host}, the process that {job} {how_it_ended(status)}.\n{_KILLED if status < 0 else _FAILED}"


def agents_ended(statuses: Mapping[str, str]) -> str:
    status = next(iter(statuses.values()))
    advice = _KILLED if status in ("-9", "137") else _FAILED
    return f"hpc_session's process on {some(statuses)} ended with status {status}.\n{advice}"


def agents_lost(hosts: Iterable[str]) -> str:
    return f"hpc_session's process on {some(hosts)} died, or lost its connection.\n{_NODE}"


def launcher_ended(status: str) -> str:
    return (
        f"the command that starts hpc_session on the job's nodes ended with status {status}.\n"
        "`%hpc_ddp doctor --probe` tries that command, and says what is in the way."
    )


def controller_died(folder: Path) -> str:
    return (
        "the process that carries cells to the ranks (ipyparallel's controller) died.\n"
        f"A login node may have ended it for its use of memory. Start again; if this recurs, see {folder}/session.log."
    )


def coordinator_failed(error: Exception, folder: Path) -> str:
    return (
        f"hpc_session itself failed ({error!r}).\n"
        f"Your code is not at fault. Start again, and please report it with {folder}/session.log."
    )
