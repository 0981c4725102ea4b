"""Starts a session's coordinator."""

import os
import pickle
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from hpc_session.client import env_watcher, frontend, owner
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import messages
from hpc_session.protocol.request import PRIVATE_OPTIONS, Request
from hpc_session.protocol.save_format import Manifest
from hpc_session.protocol.save_link import SaveSettings
from hpc_session.schedulers.choice import make_plan, this_site
from hpc_session.schedulers.plan import Plan
from hpc_session.storage import logs, records, saves
from hpc_session.util import terminal_text

_NO_START = (
    "hpc_session could not start its own process here. `hpc-ddp doctor` checks the installation. Its last words:"
)
_SLOW_START = (
    "hpc_session's own process did not start within 2 min. This machine or its disk may be overloaded. Try again."
)


def plan_session(request: Request, dry_run: bool, taken: dict[str, str] | None = None) -> tuple[str, Plan]:
    token = secrets.token_hex(3)
    name = request.name or f"ddp-{token}"
    folder, job_name = records.folder(name), f"hpc-ddp-{token}"
    return name, make_plan(request, this_site(), folder, os.getcwd(), job_name, dry_run, taken=taken)


def _save_settings(record: records.Record, plan: Plan) -> SaveSettings:
    request = record.request
    root = (
        Path(os.path.expandvars(request.save_dir)).expanduser().absolute() if request.save_dir else saves.default_root()
    )
    try:
        location = saves.prepare(root, record)
    except HpcSessionError as error:
        if request.save_dir:
            raise
        location = saves.prepare(records.root().parent / "saves", record)
        frontend.say(f"{error} Meanwhile, saves go into {location.folder}.", "stderr")
    public = replace(request, **{key: getattr(Request(), key) for key in PRIVATE_OPTIONS})
    manifest = Manifest(
        session=record.identity,
        owner=record.owner,
        cwd=messages.printable(plan.cwd),
        request=public,
        lacks_options=public != request,
    )
    return SaveSettings(location, saves.prefix_of(record), manifest)


def launch(name: str, request: Request, plan: Plan) -> records.Record:
    records.prune({save.manifest.session for save in saves.find_all()[0] if save.manifest.lacks_options})
    saves.remove_abandoned()
    notebook = owner.this_notebook()
    folder = records.create(name)
    record = records.Record(
        name=name,
        created=time.time(),
        request=request,
        scheduler=plan.scheduler,
        process=records.Process.of(os.getpid()),
        protocol=messages.VERSION.decode(),
        owner=notebook,
        job_id=plan.job_id,
    )
    try:
        records.write(folder / "session.log", b"")
        logs.enforce_limit(name)
        plan.saves = _save_settings(record, plan)
        env_watcher.remember_launch(folder)
        plan.inherited = env_watcher.set_by_cells()
        with (folder / "session.log").open("ab") as log:
            complaint = subprocess.run(
                [sys.executable, "-P", "-m", "hpc_session.coordinator"],
                input=pickle.dumps((record, plan)),
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=folder,
                env=env_watcher.variables() | {"HPC_DDP_HOME": str(records.root().parent)},
                start_new_session=True,
                timeout=120,
            ).stdout.decode(errors="replace")
        if not (folder / "record.json").exists():
            raise HpcSessionError(
                complaint.strip() or f"{_NO_START}\n{terminal_text.tail(folder / 'session.log', 8)}", "start_failed"
            )
    except (HpcSessionError, subprocess.TimeoutExpired) as error:
        shutil.rmtree(folder, ignore_errors=True)  # a coordinator that comes late finds no place for its key, and ends
        if isinstance(error, HpcSessionError):
            raise
        raise HpcSessionError(_SLOW_START, "start_failed") from None
    return records.load(name)
