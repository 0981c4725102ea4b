"""Runs schedulers' commands, always with a timeout and without the enclosing job's variables."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpc_session.processes import signal_group
from hpc_session.schedulers.replies import Reply
from hpc_session.schedulers.variables import outside_job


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
            return Reply(124, err=f"no answer within {timeout:.0f} s", argv=argv, timed_out=True)
        finally:
            if process.returncode is None:  # sites wrap these commands in scripts, so end the whole group
                signal_group(process.pid)
    return Reply(process.returncode, out, err, argv)
