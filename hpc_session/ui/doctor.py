"""`doctor`: what was detected here, and what would go wrong, each with a remedy."""

import itertools
import os
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from hpc_session import __version__
from hpc_session.client.commands import doctor_probe
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import capabilities
from hpc_session.protocol.probe_link import Line
from hpc_session.protocol.request import PRIVATE_OPTIONS, Request
from hpc_session.schedulers import job_variables
from hpc_session.schedulers.batch.adapter import BatchScheduler
from hpc_session.schedulers.catalog import BATCH_SCHEDULERS, FOR_PODS
from hpc_session.schedulers.choice import answering, make_plan, this_site
from hpc_session.schedulers.site import Site
from hpc_session.settings import config
from hpc_session.storage import records
from hpc_session.transport import addresses
from hpc_session.util import commands, versions
from hpc_session.util.units import format_bytes, format_duration
from hpc_session.util.wording import count, some

_ASK_TORCH = """
import json, torch
nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
version = ".".join(map(str, torch.cuda.nccl.version())) if nccl else None
toolkit = torch.version.cuda or torch.version.hip
print(json.dumps([torch.__version__, toolkit, version, torch.cuda.is_available(), bool(torch.version.hip)]))
"""
_BY_PREFIX = {scheduler.prefix: scheduler for scheduler in BATCH_SCHEDULERS.values()}
_WORDS = "|".join(re.escape(prefix.removeprefix("#")) for prefix in _BY_PREFIX)


def traps(script: str) -> list[tuple[str, str]]:
    """Each finding with its remedy."""
    found, directives, commands = [], defaultdict(list), list[str]()
    if "\r\n" in script:
        found.append(("The file has Windows line ends, which schedulers refuse.", "Convert it with dos2unix."))
    if not script.startswith("#!"):
        found.append(
            ("The first line is not a #! line.", "Start the file with #!/bin/bash, without a byte-order mark.")
        )
    for number, line in enumerate(script.lstrip("\ufeff").splitlines(), start=1):
        if directive := re.match(rf"(#(?:{_WORDS}))\s(.*)", line):
            if commands and not _BY_PREFIX[directive[1]].reads_late_directives:
                problem = f"Line {number}: this directive comes after a command (`{commands[0][:60]}`) and is ignored."
                found.append((problem, "Move every directive above the first command."))
            else:
                directives[directive[1]].append(directive[2])
        elif spaced := re.match(rf"(?:\s+#\s*|#\s+)({_WORDS})\s+-", line):
            remedy = f"If it should count, start it with #{spaced[1]}."
            found.append((f"Line {number}: a space makes this a comment.", remedy))
        elif line.strip() and not line.lstrip().startswith("#"):
            commands.append(line.strip())
    for prefix, texts in directives.items():
        found += _BY_PREFIX[prefix].traps(texts, "\n".join(commands))
    return found


def report(job_file: str | None, profile: str | None) -> str:
    lines = list(_job_file(Path(job_file).expanduser()) if job_file else _machine(profile))
    return "\n".join([*map(_shown, lines), _verdict(lines)])


def probe_site(options: Mapping[str, Any]) -> Iterator[str]:
    """Line by line, since a job may have to wait."""
    request, lines = doctor_probe.tiny_request(options), []
    for line in itertools.chain([_versions()], doctor_probe.lines(request)):
        lines.append(line)
        yield _shown((line[0], doctor_probe.without_secrets(line[1], request, os.environ), line[2]))
    yield _verdict(lines)


def _shown(line: Line) -> str:
    topic, found, remedy = line
    return f"{'▲' if remedy else '✓'} {topic}: {found}" + (f"\n    → {remedy}" if remedy else "")


def _verdict(lines: Sequence[Line]) -> str:
    problems = sum(bool(remedy) for _, _, remedy in lines)
    return f"{count(problems, 'thing')} to look at." if problems else "Nothing is in the way."


def _versions() -> Line:
    return "hpc_session", f"{__version__} on Python {sys.version.split()[0]} ({sys.executable})", ""


def _job_file(path: Path) -> Iterator[Line]:
    try:
        if path.exists() and (not path.is_file() or path.stat().st_size > config.MAX_FILE):
            raise HpcSessionError(f"{path} is not a file of at most 1 MB. Name your batch script.", "file")
        script = path.read_bytes().decode(errors="replace")
    except OSError as error:
        raise HpcSessionError(f"Cannot read {path}: {error.strerror}. Name your batch script.", "file") from None
    yield from [(path.name, *trap) for trap in traps(script)] or [(path.name, "none of the known traps", "")]


def _machine(profile: str | None) -> Iterator[Line]:
    site = this_site()
    schedulers = answering(site)
    yield _versions()
    pods = [] if schedulers else list(_kubernetes(site, profile))
    yield from pods or _schedulers(site, schedulers)
    if misleading := sorted(filter(job_variables.is_misleading, os.environ)):
        found = some(f"{name}={os.environ[name][:30]}" for name in misleading)
        yield "variables", found, "Ranks get their own values. Code that reads these in the notebook itself is misled."
    yield from _devices(site, bool(schedulers or pods))
    if os.path.isdir("/dev/shm"):
        size = shutil.disk_usage("/dev/shm").total
        remedy = "Mount an emptyDir with medium: Memory there, or use Docker's --shm-size=8g."
        yield "/dev/shm", format_bytes(size), remedy if size < 1 << 30 and (site.gpus or not pods) else ""
    found = some(f"{item.name} {item.address}" for item in addresses.interfaces())
    outward = any(not item.address.startswith("127.") for item in addresses.interfaces())
    remedy = "Other nodes cannot reach this host. Start the notebook on a login or compute node."
    yield "interfaces", found, remedy if schedulers and not outward else ""
    for name in sorted(name for name in os.environ if name.startswith(("NCCL_", "GLOO_"))):
        yield "network setting", f"{name}={os.environ[name]}, which the ranks keep", ""
    yield from _folder()
    yield from _configuration(profile)


def _schedulers(site: Site, schedulers: list[BatchScheduler]) -> Iterator[Line]:
    titles = [scheduler.title for scheduler in schedulers]
    remedy = "Choose with --scheduler, or set scheduler in the configuration." * (len(titles) > 1)
    yield "scheduler", " and ".join(titles) or "none answers, so sessions run on this machine", remedy
    for title, reply in site.silent.items():
        yield "scheduler", f"{title} is installed, but {' '.join(reply.split())}", "Ignore it, unless you need it."
    for scheduler in schedulers:
        if job := scheduler.enclosing_job(site, Request()):
            left = scheduler.seconds_left(site, job.job_id)
            found = f"{job.job_id}, with {count(sum(job.gpus.values()), 'GPU')} on {some(job.gpus)}"
            found += "" if left is None else f", {format_duration(left)} left"
            yield (
                "inside job",
                found,
                "Sessions end with this job; start a longer one." * (left is not None and left < 900),
            )


def _kubernetes(site: Site, profile: str | None) -> Iterator[Line]:
    try:
        request = config.resolve({"profile": profile, "gpus": 1}, config.read_files()).request
    except HpcSessionError:  # a later line says so
        request = Request(gpus=1)
    if not FOR_PODS.is_around(site) and request.scheduler != FOR_PODS.name:
        return
    if obstacle := FOR_PODS.obstacle(request):
        remedy = "Only this pod's own GPUs can be used." if site.gpus else "Until then, use --cpu-ranks N."
        yield "scheduler", "Kubernetes, where no pods can be made", f"{obstacle} {remedy}"
        return
    yield "scheduler", "Kubernetes, with all the rights that are needed. `doctor --probe` tries the network", ""
    try:
        plan = make_plan(replace(request, scheduler=FOR_PODS.name), site, Path(), os.getcwd(), "name", dry_run=True)
    except HpcSessionError as error:
        yield "workers", "their pods can't be described", str(error)
        return
    for note in [*plan.notes, *(f"{folder} is each pod's own, and goes with it" for folder in plan.ephemeral)]:
        yield "workers", note, ""


def _devices(site: Site, has_scheduler: bool) -> Iterator[Line]:
    gpus = site.gpus
    if gpus:
        found = some(f"{gpu.name or gpu.token}{' (in use)' * gpu.busy}" for gpu in gpus)
        remedy = "NCCL cannot connect MIG slices: use --gpus 1." * (sum(gpu.is_slice for gpu in gpus) > 1)
        blind = "No driver library answers, so the monitor has no readings. Check nvidia-smi, or install amdsmi."
        yield "GPUs", f"{len(gpus)}: {found}", remedy or blind * (gpus[0].uuid is None)
    elif site.gpu_problem:
        remedy = "If the package pynvml is installed, remove it, and install nvidia-ml-py again."
        yield "GPUs", f"they could not be listed ({site.gpu_problem})", remedy
    else:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        found = "none here" + ("" if hidden is None else f" (CUDA_VISIBLE_DEVICES={hidden!r})")
        remedy = "Use --cpu-ranks N, or --hosts. If this machine has GPUs, check that nvidia-smi lists them."
        yield "GPUs", found, remedy * (not has_scheduler)
    reply = commands.run([sys.executable, "-P", "-c", _ASK_TORCH], 120, env=site.env)
    if reply.code:
        yield "torch", reply.err.strip().rpartition("\n")[2], "Install torch 2.6 or newer for this Python."
        return
    version, toolkit, nccl, usable, is_amd = msgspec.json.decode(reply.out.splitlines()[-1])
    remedy = ""
    if not toolkit or not nccl:
        remedy = "For GPUs, install a CUDA build (see pytorch.org), or name another Python with --python."
    elif gpus and not usable:
        remedy = f"torch cannot use these GPUs. The driver may be too old for CUDA {toolkit}: see nvidia-smi."
    yield "torch", f"{version}, CUDA or ROCm {toolkit or 'absent'}, NCCL {nccl or 'absent'}", remedy
    if untested := versions.untested_torch(version):
        yield "torch", untested, versions.REMEDY
    if nccl and (flaw := versions.nccl_flaw(nccl)) and not is_amd:
        yield "NCCL", nccl, f"It {flaw}"
    yield from _capabilities(site)


def _capabilities(site: Site) -> Iterator[Line]:
    reply = commands.run([sys.executable, "-P", "-m", "hpc_session.engine.proofs"], 300, env=site.env)
    if reply.code:
        yield "capabilities", reply.err.strip().rpartition("\n")[2], f"No rank can start. {versions.REMEDY}"
        return
    problems = msgspec.json.decode(reply.out.splitlines()[-1], type=dict[str, str])
    for name in capabilities.with_dependents(problems):
        yield "capability", f"{name} is off", capabilities.describe(name, problems.get(name, ""))
    if not problems:
        yield "capabilities", "all that can be proven without a GPU work with this torch", ""


def _folder() -> Iterator[Line]:
    existing = next(path for path in (records.root(), *records.root().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    remedy = "Free some space, or point HPC_DDP_HOME at a folder that the compute nodes share."
    yield (
        "records",
        f"{records.root()}, {format_bytes(free)} free",
        remedy * (free < 100 << 20 or not os.access(existing, os.W_OK)),
    )


def _without_values(setting: str | Sequence[str]) -> list[str]:
    """Only the first word of each, up to its `=`. A report is pasted into tickets, and any value may be a secret."""
    texts = [setting] if isinstance(setting, str) else setting
    return [re.sub(r"(?s)([=\s]).*", r"\1...", text.strip()) for text in texts]


def _configuration(profile: str | None) -> Iterator[Line]:
    try:
        files = config.read_files()
        yield "configuration", some(file.path for file in files) or "no files", ""
        if profiles := sorted({name for file in files for name in file.profiles}):
            yield "profiles", ", ".join(profiles), ""
        for key, (value, source) in config.layered({"profile": profile}, files).items():
            shown = _without_values(value) if key in PRIVATE_OPTIONS else value
            yield "setting", f"{key} = {'off' if value is None and key != 'gpus' else shown!r}, from {source}", ""
    except HpcSessionError as error:
        yield "configuration", str(error), "Correct the file; until then no session starts."
