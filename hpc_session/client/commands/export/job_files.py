"""Writes an export's files: the script, the job, what the job runs on each node, and the private values."""

import shlex
from pathlib import Path

from msgspec.structs import replace

from hpc_session.client.commands.export import script
from hpc_session.client.commands.export.program import Program
from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request
from hpc_session.schedulers import containers, node_script
from hpc_session.schedulers.base import Scheduler
from hpc_session.schedulers.batch.adapter import BatchScheduler, layout
from hpc_session.schedulers.choice import this_site
from hpc_session.util.templates import render
from hpc_session.util.wording import some

_COUNT_VISIBLE = """$(awk -F, '{print NF ? NF : 1}' <<<"$CUDA_VISIBLE_DEVICES")"""


def write(program: Program, request: Request, scheduler: Scheduler, cwd: str, target: Path, force: bool) -> str:
    """Returns what to tell the user."""
    if target.suffix != ".py":
        raise HpcSessionError(f"Name a Python file to write, such as train.py, not {target}.", "usage")
    batch, node, values = (target.with_suffix(suffix) for suffix in (scheduler.job_suffix, ".node.sh", ".env"))
    if not force and (taken := [str(path) for path in (target, batch, node) if path.exists()]):
        raise HpcSessionError(
            f"{taken[0]} exists, and export overwrites nothing by itself. Choose another name, or add --force.",
            "file",
        )
    site, cwd = this_site(), cwd if scheduler.job_sees_notebooks_folder else str(target.absolute().parent)
    request = containers.resolve(scheduler.resolve_tools(request, site), cwd)
    if isinstance(scheduler, BatchScheduler):
        request = scheduler.shape(request, site.survey(scheduler, request))
    text, lost = script.render(program, request.backend, request.ranks_per_gpu)
    each, is_exact = _ranks_per_node(request, scheduler)
    lost += [] if is_exact else ["the uneven number of ranks for each node; the job starts the largest on all"]
    marker = str(target.absolute().with_name(f".{target.stem}.failed"))
    job_name = "".join(c if c.isalnum() else "-" for c in node.name.partition(".")[0])
    files = {
        target: text,
        node: _node_script(request, program, cwd, target.absolute(), each, marker),
        batch: scheduler.export(request, site, job_name, node_script.run_script(request, node.absolute(), cwd), marker),
    }
    if program.private.names:
        if values.exists() and not (force and values.read_bytes().startswith(b"HPC_DDP_")):
            raise HpcSessionError(
                f"{values} exists, and may be your own. Choose another name, or move that file.", "file"
            )
        files[values] = program.private.text()
    # The user's own words for the scheduler can set variables too, and must stand in the job's script.
    modes = {values: 0o600, batch: 0o700 if request.extra or request.directives else 0o777}
    modes |= {batch: 0o600} if scheduler.job_holds_variables else {}
    try:
        for path, content in files.items():
            path.unlink(missing_ok=True)  # it would keep its mode
            path.touch(modes.get(path, 0o666), exist_ok=False)
            path.write_text(content, encoding="utf-8", errors="surrogateescape")
    except OSError as error:
        raise HpcSessionError(
            f"Cannot write {error.filename}: {error.strerror}. Choose another folder.", "file"
        ) from None
    lines = [f"Wrote {target}, {batch} and {node}. Run it with: {scheduler.submit_command} {shlex.quote(str(batch))}"]
    if names := ["--setup" if name == "SETUP" else name for name in program.private.names]:
        lines.append(f"{values}, which only you can read, holds {some(names, 40)}. Keep it out of git.")
    if scheduler.job_holds_variables:
        lines.append(
            f"{batch}, which only you can read, holds the variables of the notebook's pod. Keep it out of git."
        )
    return "\n".join(lines + [f"Not carried over: {item}" for item in lost] + program.warnings)


def _ranks_per_node(request: Request, scheduler: Scheduler) -> tuple[str, bool]:
    """Shell text for torchrun's --nproc-per-node, and whether that makes the ranks that were asked for."""
    visible = _COUNT_VISIBLE if request.device == "cpu" else "gpu"
    if not request.devices:
        return visible, True
    if (sizes := layout(request)) is None:  # the scheduler chooses the nodes
        return f"$([ $nodes = 1 ] && echo {request.devices} || echo {visible})", True
    if request.whole_nodes and not request.cpu_ranks and len(set(sizes)) > 1:
        return str(max(sizes)), False
    if len(set(sizes)) > 1 and isinstance(scheduler, BatchScheduler) and not request.cpu_ranks:
        return visible, True
    return str(max(sizes)), len(set(sizes)) == 1


def _node_script(request: Request, program: Program, cwd: str, target: Path, each: str, marker: str) -> str:
    private, values = program.private, shlex.quote(str(target.with_suffix(".env")))
    python = node_script.python(request, cwd)
    interface = [f"{name}_SOCKET_IFNAME={request.interface}" for name in ("NCCL", "GLOO") if request.interface]
    variables = "".join(private.in_shell(name, value) for name, value in program.env.items())
    variables += node_script.prepare(replace(request, setup=tuple(map(private.command, request.setup))), cwd)
    variables += "".join(f"export {shlex.quote(pair)}\n" for pair in interface)
    variables += "".join(private.in_shell(*pair.split("=", 1)) for pair in request.env)
    variables = f"if [ -f {values} ]; then source {values}; fi\n" * bool(private.names) + variables
    ranks = f"${{granted:-{each}}}"
    if request.ranks_per_gpu > 1:  # torchrun's own word for the number of GPUs can't be multiplied
        gpus = ranks.replace("gpu", f"$({python} -c 'import torch; print(torch.cuda.device_count())')")
        ranks = f"$(({request.ranks_per_gpu} * {gpus}))"
    wait = node_script.await_child("kill -s $name $child", render("export-watch-others.sh"))
    return render(
        "export-node.sh",
        marker=shlex.quote(marker),
        variables=variables,
        python=python,
        ranks=ranks,
        script=shlex.quote(str(target)),
        wait=wait,
    )
