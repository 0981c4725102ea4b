"""The Jupyter server's routes behind the JupyterLab panel. They hold no state, take no path and reveal no key."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from hpc_session.client import link, registry
from hpc_session.client.commands import saving, wait
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import client_link, messages
from hpc_session.protocol.endings import STOP_REASONS
from hpc_session.protocol.request import NAME_PATTERN
from hpc_session.settings import config
from hpc_session.snapshot import Snapshot
from hpc_session.storage import records, transcripts
from hpc_session.ui import panel_output
from hpc_session.views import html, line, text

_POLL_PATIENCE = 2
_ENDED_SHOWN, _ENDED_FOR = 3, 4 * 86400  # a long weekend
_REQUESTS: dict[str, Callable[[], client_link.FromClient]] = {
    "interrupt": client_link.InterruptCell,
    "pause": client_link.PauseLoop,
    "resume": client_link.ResumeLoop,
    "restart": client_link.Restart,
}


class Handler(APIHandler):
    auth_resource = "hpc-session"
    _track_activity = False  # an open panel must not keep a hub from culling an idle server

    async def answer(self, work: Callable[[], dict[str, Any]]) -> None:
        try:
            reply = await asyncio.to_thread(work)
        except HpcSessionError as error:
            self.set_status(409)
            reply = {"message": str(error)}
        self.finish(messages.encode(reply))


class Sessions(Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        root = Path(self.settings["server_root_dir"]).expanduser()
        await self.answer(lambda: _sessions(root))


class Setup(Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        folder = Path(self.settings["server_root_dir"]).expanduser()
        await self.answer(lambda: _setup(folder))


class StacksOrLogs(Handler):
    @web.authenticated
    @authorized
    async def get(self, name: str, what: str) -> None:
        read = registry.stacks if what == "stacks" else registry.logs
        await self.answer(lambda: {"text": read(records.load(name))})


class LastOutput(Handler):
    @web.authenticated
    @authorized
    async def get(self, name: str) -> None:
        await self.answer(lambda: panel_output.render(records.load(name)))


class Action(Handler):
    @web.authenticated
    @authorized
    async def post(self, name: str, action: str) -> None:
        await self.answer(lambda: _act(records.load(name), action))


def _sessions(root: Path) -> dict[str, Any]:
    found, problems = records.load_all()
    over = [record for record in found if records.is_over(record)]  # once, or one that ends now would show twice
    sessions = [_describe(record) | _whose(record, root) for record in found if record not in over]
    ended = [{"text": str(link.ended(record))} | _whose(record, root) for record in _lately_ended(over)]
    return {"sessions": sessions, "ended": ended, "problems": problems}


def _describe(record: records.Record) -> dict[str, Any]:
    snapshot = registry.snapshot(record, _POLL_PATIENCE)
    return {
        "identity": record.identity,
        "state": snapshot.state,
        "level": snapshot.level,
        "verdict": snapshot.verdict,
        "brief": text.brief(snapshot),
        "warning": snapshot.warning,
        "imminent": _is_imminent(snapshot),
        "html": html.for_panel(snapshot),
        "cell": snapshot.cell,
        "paused": snapshot.pausing or snapshot.paused_after is not None,
        "monitor": html.render(snapshot),  # these two feed a notebook's own views, where its kernel doesn't
        "line": line.render(line.of(snapshot)),
    }


def _whose(record: records.Record, root: Path) -> dict[str, Any]:
    """The notebook's kernel, and its path as long as that is still the same file."""
    kernel, path = "", ""
    if owner := record.owner:
        kernel = Path(owner.kernel).stem.removeprefix("kernel-")
        with contextlib.suppress(OSError):  # it has been moved, or deleted
            is_same = owner.file.partition(" ")[0] == str(Path(owner.path).stat().st_ino)
            path = os.path.relpath(owner.path, root) if is_same else ""
    return {"name": record.name, "kernel": kernel, "notebook": path}


def _lately_ended(over: list[records.Record]) -> list[records.Record]:
    """Those that have ended by themselves, or whose end has something to say. The latest first."""
    notable = [record for record in reversed(over) if not _was_plainly_stopped(record)]
    files = ((record, records.folder(record.name) / records.LAST_CELL) for record in notable[:_ENDED_SHOWN])
    return [record for record, path in files if path.exists() and time.time() - path.stat().st_mtime < _ENDED_FOR]


def _was_plainly_stopped(record: records.Record) -> bool:
    return record.end_kind in STOP_REASONS and not record.epilogue


def _is_imminent(snapshot: Snapshot) -> bool:
    return any(seconds is not None and seconds < 120 for seconds in (snapshot.seconds_left, snapshot.release_in))


def _setup(folder: Path) -> dict[str, Any]:
    try:
        profiles, problem = sorted({name for file in config.read_files(folder) for name in file.profiles}), ""
    except HpcSessionError as error:
        profiles, problem = [], str(error)
    return {"profiles": profiles, "problem": problem, "style": html.STYLE}


def _act(record: records.Record, action: str) -> dict[str, Any]:
    if action == "save":
        return {"text": "\n".join(saving.describe(saving.make(record, None)))}
    if action == "stop":
        registry.stop(record, "stopped_in_panel")
        wait.require_saved(transcripts.load(record, records.BEFORE_END))
    else:
        registry.tell(record, _REQUESTS[action]())
    return {}


def _load_jupyter_server_extension(server: Any) -> None:
    base = url_path_join(server.web_app.settings["base_url"], "hpc-session")
    routes = [
        (f"{base}/sessions", Sessions),
        (f"{base}/setup", Setup),
        (f"{base}/sessions/({NAME_PATTERN})/(stacks|logs)", StacksOrLogs),
        (f"{base}/sessions/({NAME_PATTERN})/output", LastOutput),
        (f"{base}/sessions/({NAME_PATTERN})/(interrupt|pause|resume|restart|save|stop)", Action),
    ]
    server.web_app.add_handlers(".*$", routes)
