"""Runs schedulers' commands, always with a timeout and without the enclosing job's variables."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpc_session.devices import VISIBILITY_VARIABLES
from hpc_session.placement import is_misleading
from hpc_session.processes import signal_group

_OF_A_JOB = re.compile(
    r"(SLURM|SLURMD|SRUN|SQUEUE|SCANCEL|PBS|LSB|JUPYTERHUB|JPY)_.*|CUDA_VISIBLE_DEVICES\d+|GPU_DEVICE_ORDINAL|NCPUS"
)
_OF_THE_SITE = re.compile(
    r"SLURM_(CONF.*|JWT)|PBS_(CONF_FILE|DEFAULT|SERVER.*|EXEC|HOME)|LSB_(DEFAULT.*|CONFDIR|SHAREDIR)"
)
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")


@dataclass(frozen=True)
class Reply:
    code: int
    out: str = ""
    err: str = ""
    argv: Sequence[str] = ()

    def __str__(self) -> str:
        said = "\n".join(part.strip() for part in (self.err, self.out) if part.strip())[-2000:] or "(nothing)"
        return f"`{shlex.join(self.argv)}` ended with status {self.code} and said:\n{said}"


def outside_job(env: Mapping[str, str]) -> dict[str, str]:
    """An environment from which a new job or step inherits nothing of the current one."""
    dropped = {*VISIBILITY_VARIABLES}
    if any(name in env for name in _JOB_IDS):
        dropped |= {"TMPDIR", "OMP_NUM_THREADS"}
    return {
        name: value
        for name, value in env.items()
        if _OF_THE_SITE.fullmatch(name) or not (_OF_A_JOB.fullmatch(name) or is_misleading(name) or name in dropped)
    }


def run(
    argv: Sequence[str], timeout: float = 30, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> Reply:
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=cwd,
            env=outside_job(os.environ) if env is None else env,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        return Reply(127, err=f"{argv[0]}: {error.strerror}", argv=argv)
    with process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return Reply(124, err=f"no answer within {timeout:.0f} s", argv=argv)
        finally:
            if process.returncode is None:  # sites wrap these commands in scripts, so end the whole group
                signal_group(process.pid)
    return Reply(process.returncode, out, err, argv)
