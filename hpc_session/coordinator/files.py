"""The coordinator's writes. One thread does them all, so that a slow or full disk never stalls the session."""

import contextlib
import getpass
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hpc_session import records
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import messages
from hpc_session.snapshot import Report, Snapshot

MAX_LOG = 64 << 20  # then it becomes NAME.1, which replaces the one before


class Files:
    def __init__(self, record: records.Record, cwd: str, complain: Callable[[str], None]) -> None:
        self.record, self.folder = record, records.folder(record.name)
        self._cwd, self._complain = cwd, complain
        self._writer = ThreadPoolExecutor(1)

    def _write(self, action: Callable[[], None], what: str) -> None:
        def attempt() -> None:
            try:
                action()
            except OSError as error:
                self._complain(f"Cannot write {what}: {error.strerror}. The session goes on; free some space.")
            except HpcSessionError as error:
                self._complain(str(error).partition(" Free some")[0] + " The session goes on without it.")

        self._writer.submit(attempt)

    def save_record(self) -> None:
        self._write(lambda: records.save(self.record), "the session's record")

    def log(self, rank: int | None, text: str) -> None:
        path = self.folder / ("session.log" if rank is None else f"rank-{rank}.log")
        text = f"{time.strftime('%F %T')} {text}\n" if rank is None else text

        def append() -> None:
            with path.open("a", encoding="utf-8", newline="") as file:
                file.write(text)
                if file.tell() > MAX_LOG:
                    path.replace(f"{path}.1")

        self._write(append, f"the logs in {self.folder}")

    def report(self, snapshot: Snapshot | None) -> None:
        """For the class table. None withdraws the report."""
        if not (folder := self.record.request.report_to):
            return
        user = _user()
        path = Path(self._cwd, os.path.expanduser(folder)) / f"{user}.{self.record.name}.json"
        if snapshot is None:
            return self._write(lambda: path.unlink(missing_ok=True), str(path))
        report = Report(
            user=user,
            name=snapshot.name,
            updated=time.time(),
            state=snapshot.state,
            reason=snapshot.reason[:200] if snapshot.state == "queued" else "",  # other reasons can quote output
            world_size=snapshot.world_size,
            active=sum(rank.active for rank in snapshot.ranks),
            idle_seconds=snapshot.idle_seconds,
            seconds_left=snapshot.seconds_left,
        )
        self._write(lambda: records.write(path, messages.encode(report), 0o644), str(path))

    def remove_keys(self) -> None:
        """After the writes so far, so that a client that finds no key can read why in the record."""
        for name in ("key", "ticket.json"):
            self._writer.submit((self.folder / name).unlink, missing_ok=True)

    def close(self) -> None:
        self._writer.shutdown()


def _user() -> str:
    with contextlib.suppress(KeyError, OSError):
        return re.sub(r"[^\w.@-]", "_", os.environ.get("JUPYTERHUB_USER") or getpass.getuser())
    return str(os.getuid())
