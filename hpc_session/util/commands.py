"""Runs another program, always with a timeout."""

import contextlib
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpc_session.util.processes import signal_group


@dataclass(frozen=True)
class Reply:
    code: int
    out: str = ""
    err: str = ""
    argv: Sequence[str] = ()
    timed_out: bool = False

    def __str__(self) -> str:
        said = "\n".join(part.strip() for part in (self.err, self.out) if part.strip())[-2000:] or "(nothing)"
        return f"`{shlex.join(self.argv)}` ended with status {self.code} and said:\n{said}"


def run(
    argv: Sequence[str],
    timeout: float = 30,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    give_up: Callable[[], bool] = lambda: False,
) -> Reply:
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=cwd,
            env=env,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        return Reply(127, err=f"{argv[0]}: {error.strerror}", argv=argv)
    began = time.monotonic()
    with process:
        try:
            while (waited := time.monotonic() - began) < timeout and not give_up():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    out, err = process.communicate(timeout=min(0.5, timeout - waited))
                    return Reply(process.returncode, out, err, argv)
        finally:
            if process.returncode is None:  # sites wrap these commands in scripts, so end the whole group
                signal_group(process.pid)
    return Reply(124, err=f"no answer within {waited:.0f} s", argv=argv, timed_out=True)
