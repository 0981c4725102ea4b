"""Known mistakes in the shape of a user's own Slurm job. Pure."""

import re
import shlex
from collections.abc import Sequence

_SHORT = {"-N": "nodes", "-n": "ntasks", "-G": "gpus"}
_SPAWNERS = r"torchrun|torch\.distributed\.(run|launch)|accelerate\s+launch|\bdeepspeed\b|fabric\s+run"
_LAUNCHERS = r"\b(srun|mpirun|mpiexec)\b"


def _options(text: str) -> dict[str, str]:
    try:
        words = shlex.split(text, comments=True)
    except ValueError:
        words = text.split()
    options = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            options[name] = value or following
        elif word[:2] in _SHORT:
            options[_SHORT[word[:2]]] = word[2:].lstrip("=") or following
    return options


def _number(text: str | None) -> int | None:
    match = re.search(r"(?:^|:)(\d{1,9})(?:-\d+)?$", text or "")
    return int(match[1]) if match else None


def find(directives: Sequence[str], body: str) -> list[tuple[str, str]]:
    options = {name: value for text in directives for name, value in _options(text).items()}
    found = []
    nodes, tasks, each = (_number(options.get(name)) for name in ("nodes", "ntasks", "ntasks-per-node"))
    gres = next((part for part in options.get("gres", "").split(",") if part.startswith("gpu")), None)
    per_node = _number(options.get("gpus-per-node")) or (gres and (_number(gres) or 1))
    if each and not nodes and not tasks:
        problem = "--ntasks-per-node stands without --nodes or --ntasks, so the tasks of only one node may start."
        found.append((problem, "Add --nodes."))
    nodes = nodes or (-(-tasks // each) if tasks and each else 1)
    tasks = tasks or (each or 1) * nodes
    gpus = _number(options.get("gpus")) or (per_node and per_node * nodes)
    gpus = gpus or (_number(options.get("gpus-per-task")) or 0) * tasks
    spawns, launches = re.search(_SPAWNERS, body), re.search(_LAUNCHERS, body)
    if not launches and (nodes > 1 or (tasks > 1 and not spawns)):
        found.append(("Without srun, the program runs once, on the first node.", "Put srun before the command."))
    if not gpus:
        found.append(("No GPU is requested.", "Add --gpus-per-node=N, unless the partition gives whole nodes."))
    elif spawns and launches and tasks != nodes and not re.search(r"srun.*(--ntasks|-n\s*\S)", body):
        problem = f"{tasks} tasks each start a launcher ({spawns[0]}), which starts a process for every GPU."
        found.append((problem, "Use --ntasks-per-node=1."))
    elif not spawns and tasks != gpus:
        problem = f"{tasks} task(s) do not match {gpus} GPU(s), so some GPUs stay idle or are shared."
        found.append((problem, "Ask for one task for each GPU, or start torchrun in one task for each node."))
    if "gpus-per-task" in options and "gpu-bind" not in options and "--gpu-bind" not in body:
        problem = "--gpus-per-task can hide the other GPUs from NCCL (invalid device ordinal)."
        found.append((problem, "Use --gpus-per-node, and torch.cuda.set_device(local_rank)."))
    return found
