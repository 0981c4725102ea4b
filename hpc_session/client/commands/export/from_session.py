"""Exports the cells that have succeeded on a session's ranks, in the order in which they ran."""

import os
from pathlib import Path

from msgspec.structs import replace

from hpc_session.client import link
from hpc_session.client.attachment import Attachment
from hpc_session.client.commands.export import job_files
from hpc_session.client.commands.export.script import Cell, Program, describe
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import messages
from hpc_session.schedulers import SCHEDULERS
from hpc_session.settings import env_sync
from hpc_session.util.wording import count


def export(session: Attachment, target: Path, force: bool) -> str:
    """Returns what to tell the user."""
    snapshot, request, cwd = session.snapshot(), session.record.request, os.getcwd()
    journal = link.ask(session.record, messages.GetJournal(), messages.Journal)
    program = read(journal, cwd, fixed={pair.partition("=")[0] for pair in request.env})
    if not program.has_cells:
        raise HpcSessionError("No cell has succeeded on these ranks, so there is nothing to export.")
    program.lost += ["the cell that is still running"] if snapshot.state == "running" else []
    request = request if request.world_size else replace(request, gpus=len(snapshot.ranks) // request.ranks_per_gpu)
    return job_files.write(program, request, SCHEDULERS[snapshot.scheduler], cwd, target, force)


def read(journal: messages.Journal, cwd: str, fixed: set[str]) -> Program:
    """`cwd` is where the job begins. `fixed` are the variables that --env sets."""
    program = Program(needs_cpu_side=journal.used_cpu_side)
    if journal.before_restart:
        program.lost.append(f"{count(journal.before_restart, 'cell')} that ran before the ranks were restarted")
    if journal.dropped:
        program.lost.append(f"the first {count(journal.dropped, 'cell')}, since the session keeps only so much code")
    succeeded = {entry.deed.text for entry in journal.entries if entry.outcome.status == "ok"}
    seen, kernel = messages.Surroundings(os.fsencode(cwd)), ""
    for entry in journal.entries:
        deed, status = entry.deed, entry.outcome.status
        if following := deed.following:
            seen = seen if kernel in ("", following.kernel) else following.at_attach or following.now
            _follow(program, seen, following.now, fixed)
            seen, kernel = following.now, following.kernel
        if deed.kind == "code" and status == "ok":
            program.steps.append(Cell(deed.name or "a cell", deed.text, entry.ranks))
        elif deed.kind == "code" and deed.text.strip():
            name = describe(deed.name, "failed" if status == "error" else "interrupted", deed.text)
            program.lost.append(name + (" (a run of it that succeeded is there)" if deed.text in succeeded else ""))
        elif deed.kind == "push" and status == "ok":
            program.lost += [
                f"the pushed variable {name}; define or load it in the script" for name in deed.text.split()
            ]
        elif deed.kind in ("script", "sync"):
            program.lost.append(f"%hpc_ddp {'run' if deed.kind == 'script' else 'sync'} {deed.text}")
    program.lost += ["the before-end cell; let the script save its own work"] if journal.has_before_end else []
    return program


def _follow(program: Program, seen: messages.Surroundings, now: messages.Surroundings, fixed: set[str]) -> None:
    for name, variable in now.env.items():
        if variable != seen.env.get(name) and name not in fixed:
            program.set_variable(name, env_sync.value_of(variable))
    if now.cwd != seen.cwd:
        program.steps.append(f"os.chdir({os.fsdecode(now.cwd)!r})")
    for place, before, after in (("[:0] =", seen.path_front, now.path_front), (" +=", seen.path_back, now.path_back)):
        if added := [os.fsdecode(entry) for entry in after if entry not in before]:
            program.steps.append(f"sys.path{place} {added!r}")
