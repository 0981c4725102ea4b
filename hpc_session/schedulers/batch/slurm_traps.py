"""Known mistakes in the shape of a user's own Slurm job. Pure."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hpc_session.schedulers.batch import job_commands
from hpc_session.schedulers.batch.job_commands import Start

Trap = tuple[str, str]
_SHORT = {"-N": "nodes", "-n": "ntasks", "-G": "gpus", "-C": "constraint"}
_SPELLINGS = {"tasks-per-node": "ntasks-per-node", "tasks": "ntasks"}
_LAUNCHERS = {"srun", "mpirun", "mpiexec"}
_OWN_COUNTS = re.compile(r"\$\{?SLURM_(NNODES|JOB_NUM_NODES|NTASKS|NPROCS)\}?")
_OWN_RANKS = re.compile(r"\$\{?SLURM_(NODEID|PROCID)\}?")
_CHECK = "Check that each GPU gets one process: from a task of its own, or from one torchrun on each node."


class _Unknown(Exception):
    """What a verdict would need."""


@dataclass(frozen=True)
class _Shape:
    nodes: int
    tasks: int
    gpus: int


def _options(words: Sequence[str]) -> dict[str, str]:
    options = {}
    for word, env_update in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            name = name.replace("_", "-")
            options[_SPELLINGS.get(name, name)] = value or env_update
        elif word[:2] in _SHORT:
            options[_SHORT[word[:2]]] = env_update if word == "-np" else word[2:].lstrip("=") or env_update
    return options


def _words(directive: str) -> list[str]:
    try:
        return shlex.split(directive, comments=True)
    except ValueError:
        return directive.split()


def _number(options: Mapping[str, str], name: str, job: _Shape | None = None) -> int:
    """0 if it is not given."""
    if name not in options:
        return 0
    if job and (own := _OWN_COUNTS.fullmatch(options[name])):
        return job.nodes if "NODES" in own[1] else job.tasks
    if not (match := re.search(r"(?:^|:)(\d{1,9})(?:-\d+)?$", options[name])):
        raise _Unknown(f"the value of --{name}, which is {options[name][:40]}")
    return int(match[1])


def _shape(options: Mapping[str, str], job: _Shape | None = None) -> _Shape:
    """Of the job, or with `job`, of one of its steps."""
    nodes, tasks, each = (_number(options, name, job) for name in ("nodes", "ntasks", "ntasks-per-node"))
    gres = next((part for part in options.get("gres", "").split(",") if part.startswith("gpu")), "")
    per_node = _number(options, "gpus-per-node") or (
        _number({"gres": gres if re.search(r":[\d$<{]", gres) else "1"}, "gres") if gres else 0
    )
    if job:
        is_resized = nodes not in (0, job.nodes)
        nodes = nodes or min(job.nodes, tasks or job.nodes)
        tasks = tasks or each * nodes or (max(nodes, job.tasks // job.nodes * nodes) if is_resized else job.tasks)
    else:
        nodes = nodes or (-(-tasks // each) if tasks and each else 1)
        tasks = tasks or (each or 1) * nodes
    gpus = _number(options, "gpus") or per_node * nodes or _number(options, "gpus-per-task") * tasks
    return _Shape(nodes, tasks, gpus or (job.gpus * nodes // job.nodes if job else 0))


def find(directives: Sequence[str], body: str) -> list[Trap]:
    options = {name: value for text in directives for name, value in _options(_words(text)).items()}
    found = []
    if options.get("ntasks-per-node", "1") != "1" and not {"nodes", "ntasks"} & options.keys():
        problem = "--ntasks-per-node stands without --nodes or --ntasks, so the tasks of only one node may start."
        found.append((problem, "Add --nodes."))
    starts = job_commands.find(body, _LAUNCHERS) or [Start("", [], "", [])]
    is_alone = not job_commands.uses_background(body)
    for start in starts:
        try:
            for trap in _judge(start, options, is_alone):
                if len(starts) > 1 and not is_alone:
                    raise _Unknown("knowing how the commands that run side by side share the GPUs")
                found.append(trap)
        except _Unknown as unknown:
            found.append((f"Can't tell whether each GPU gets one process, without {unknown}.", _CHECK))
    return list(dict.fromkeys(found))


def _judge(start: Start, options: Mapping[str, str], is_alone: bool) -> Iterator[Trap]:
    if not start.program:
        raise _Unknown("seeing the command that starts the training")
    if start.launcher not in ("", *_LAUNCHERS):
        raise _Unknown(f"knowing what {start.launcher} starts")
    job, of_step, own = _shape(options), _options(start.launcher_words), _options(start.own_words)
    if start.launcher.startswith("mpi") and {"-N", "-npernode", "--map-by", "-ppn"} & set(start.launcher_words):
        raise _Unknown(f"knowing where {start.launcher} places its processes")
    step = _shape(of_step, job) if start.launcher else _Shape(1, 1, job.gpus // job.nodes)
    if not step.gpus and {"exclusive", "constraint"} & options.keys():
        raise _Unknown("knowing how many GPUs a node has")
    if not step.gpus:
        yield "No GPU is requested.", "Add --gpus-per-node=N, unless the partition gives whole nodes."
    if start.program == "deepspeed" and not start.launcher and {"hostfile", "launcher"} & own.keys():
        return  # it reaches the other nodes itself
    if not start.launcher and job.nodes > 1 and start.program == "accelerate launch":
        raise _Unknown("Accelerate's configuration. Without srun, only DeepSpeed's launcher reaches other nodes")
    if not start.launcher and (job.nodes > 1 or (job.tasks > 1 and job.gpus > 1 and not start.spawns)):
        yield "Without srun, the program runs once, on the first node.", "Put srun before the command."
    elif start.spawns:
        own = _filled_in(start, own, job)
        yield from _judge_spawner(start.program, own, step)
        if start.program.startswith("torch"):
            yield from _judge_meeting(start, own, step, is_alone)
    elif step.gpus and step.tasks != step.gpus:
        problem = f"{step.tasks} task(s) do not match {step.gpus} GPU(s), so some GPUs stay idle or are shared."
        if step.tasks == step.nodes:
            problem += " Can't tell whether the program starts a process for each GPU itself, which would be right."
        yield problem, "Ask for one task for each GPU, or start torchrun in one task for each node."
    hides = "gpus-per-task" in {*options, *of_step} and not {"gpu-bind", "gres-flags"} & {*options, *of_step}
    if hides and step.tasks > step.nodes and not start.spawns:
        problem = "--gpus-per-task can hide the other GPUs from NCCL (invalid device ordinal)."
        yield problem, "Use --gpus-per-node, and torch.cuda.set_device(local_rank)."


def _filled_in(start: Start, own: Mapping[str, str], job: _Shape) -> dict[str, str]:
    """A spawner's options, with the job's own counts as numbers."""
    if start.program.startswith("torch") and ("nproc-per-node" not in own or ("nnodes" not in own and job.nodes > 1)):
        for word in start.own_words:
            if word.startswith("$") and word not in own.values():
                raise _Unknown(f"the options in {word[:40]}")
    return {
        name: str(_number(own, name, job)) if _OWN_COUNTS.fullmatch(value) else value for name, value in own.items()
    }


def _judge_spawner(program: str, own: Mapping[str, str], step: _Shape) -> Iterator[Trap]:
    is_torchs = program.startswith("torch")
    each = own.get("nproc-per-node", "1") if is_torchs else own.get("num-gpus", "")
    if step.nodes == 1:
        each = each or own.get("num-processes", "")
    if step.tasks != step.nodes and not (is_torchs and each == "1" and step.tasks == step.gpus):
        problem = f"{step.tasks} tasks each start a launcher ({program}), which starts a process for every GPU."
        yield problem, "Use --ntasks-per-node=1."
    elif each.isdecimal() and step.gpus and int(each[:9]) * step.tasks != step.gpus:
        problem = f"{program} starts {each} process(es) on each node, which has {step.gpus // step.nodes} GPU(s)."
        yield problem, "Use --nproc-per-node=gpu." if is_torchs else "Give it the number of GPUs."


def _judge_meeting(start: Start, own: Mapping[str, str], step: _Shape, is_alone: bool) -> Iterator[Trap]:
    """Whether the copies of torch's launcher find each other."""
    program, rank = start.program, own.get("node-rank", "")
    nodes = "1" if "standalone" in own else own.get("nnodes", "1")
    told = int(nodes[:9]) if nodes.isdecimal() else step.tasks
    if is_alone and step.tasks == 1 < told:
        problem = f"{program} waits for {told} nodes, but runs on one, and nothing else runs until it ends."
        yield problem, "Start it on all nodes with one srun, or end each node's command with & and then wait."
    is_fixed = rank.isdecimal() or (_OWN_RANKS.fullmatch(rank) and not start.has_own_shell)
    if is_fixed and step.tasks > 1 and told > 1 and own.get("rdzv-backend", "static") == "static":
        problem = f"Every node gets the same --node-rank: {rank[:40]} is settled before the nodes start."
        yield problem, "Use --rdzv-backend=c10d with --rdzv-endpoint, which needs no rank."
    elif not rank and step.tasks == told == step.nodes > 1 and own.get("rdzv-backend", "static") == "static":
        problem = f"{program} has no --node-rank and no --rdzv-backend, so every node takes itself for the first."
        yield problem, "Use --rdzv-backend=c10d with --rdzv-endpoint."
    if step.tasks == step.nodes > 1 and told != step.nodes:
        problem = f"{program} is told of {nodes} node(s), but runs on {step.nodes}."
        yield problem, "Give it --nnodes=$SLURM_NNODES and a rendezvous endpoint, without --standalone."
