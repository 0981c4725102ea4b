"""Makes one script of the rank cells, which trains as they did. Pure."""

import ast
import re
import textwrap
from dataclasses import dataclass, field

from hpc_session.client.commands.export.private_values import LOAD_IN_PYTHON, LOADER, PrivateValues
from hpc_session.schedulers import placement
from hpc_session.settings import env_sync
from hpc_session.util import backends

_PROLOGUE = '''"""Exported from a notebook by hpc_session. Run it with torchrun."""
{futures}
import os
import sys

if not os.environ.get("PYTHONHASHSEED"):  # as in the notebook, a set has the same order on all ranks
    os.execve(sys.executable, sys.orig_argv, os.environ | dict(PYTHONHASHSEED="0"))

from datetime import timedelta
from importlib.machinery import ModuleSpec, PathFinder
from time import sleep as _sleep

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import hpc_session
{sharing}
rank, local_rank, world_size = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
_rank = rank  # a cell may use that name for something else
{setup}
__spec__ = ModuleSpec("__main__", None)  # so that a loader's spawned workers don't run this script again
sys.path[: not sys.flags.safe_path] = [""]  # as in a notebook, modules come from the current folder
_patience = timedelta(days=1)  # ranks wait for one that has long work of its own
_init_process_group, _store = dist.init_process_group, next(dist.rendezvous("env://", timeout=_patience))[0]
_store = dist.PrefixStore(f"cells/{{os.environ.get('TORCHELASTIC_RESTART_COUNT')}}", _store)


class _BesideThisScript:
    """Where a module is looked for last, also after the folders that cells add to sys.path."""

    @staticmethod
    def find_spec(name, path=None, target=None, _folder=os.path.dirname(os.path.abspath(__file__))):
        return None if path else PathFinder.find_spec(name, [_folder])


def _join(backend=None, *args, _dist=dist, _size=world_size, **kwargs):
    """As in the notebook, code that calls init_process_group gets the group that exists."""
    backend = "gloo" if backend == "gloo" else "{backend}"
    if _dist.is_initialized() and _dist.get_backend() != backend:
        _dist.destroy_process_group()
    if not _dist.is_initialized():
        store = _dist.PrefixStore(f"group/{{_store.add(f'joins/{{_rank}}', 1)}}", _store)
        _init_process_group(backend, store=store, rank=_rank, world_size=_size, timeout=_patience)


def _begin_cell(number, on_all_ranks=True, *, _size=world_size):
    """As in the notebook, a cell begins when the last has ended on every rank."""
    global _on_all_ranks
    _on_all_ranks = on_all_ranks
    if _store.add(f"arrived/{{number}}", 1) == _size:
        _store.set(f"begun/{{number}}", "")
    _store.wait([f"begun/{{number}}"], _patience)
    _join()


sys.meta_path.append(_BesideThisScript)
dist.init_process_group = dist.device_mesh.init_process_group = _join
_begin_cell(0)
hpc_session.adapt_frameworks(on_all_ranks=lambda: _on_all_ranks)  # Lightning and Accelerate use all ranks
torch.seed()
'''
_SHARING = """
# {each} ranks share each GPU. As in the notebook, a node poses as so many, and LOCAL_RANK names a rank's GPU.
_gpus = int(os.environ["LOCAL_WORLD_SIZE"]) // {each}
_turn, _gpu = divmod(int(os.environ["LOCAL_RANK"]), _gpus)
_node, _nodes = int(os.environ["GROUP_RANK"]) * {each} + _turn, int(os.environ["GROUP_WORLD_SIZE"]) * {each}
os.environ.update(LOCAL_RANK=str(_gpu), LOCAL_WORLD_SIZE=str(_gpus))
os.environ.update(GROUP_RANK=str(_node), GROUP_WORLD_SIZE=str(_nodes))
"""
_NCCL_SHARING = """if torch.cuda.nccl.version() >= (2, 30):
    os.environ.update({new!r})
else:
    os.environ.update({old!r}, NCCL_HOSTID=f"hpc-session-{{_node}}")
"""
_SETUP = {
    "nccl": 'device = torch.device("cuda", local_rank)\ntorch.cuda.set_device(device)',
    "gloo": 'device = torch.device("cpu")',
}
_DISPLAY = """

class display:  # prints what a notebook would show, and serves as its own handle
    def __init__(self, *objects, **options):
        self.update(*objects)

    def update(self, *objects, **options):
        print(*objects)

    display = update


__import__("IPython.display").display.display = display
"""
_EPILOGUE = """
_begin_cell("end")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
# A mesh keeps gloo's threads alive, and one that still frees a tensor while Python exits aborts the process.
_sleep(1)
"""
_ENDS_THE_CELL = "try:\n    pass\nexcept SystemExit as _leaving:\n    if _leaving.code:\n        raise"
_LEAVES = re.compile(r"\b(exit|quit)\(|SystemExit")
_SETS_A_VARIABLE = re.compile(r"environ(\[.*\][^=!<>]*=[^=]|\.(update|setdefault)\b|\s*\|=)|putenv\(")
_ONLY_IPYTHON = re.compile(r"^[%!?]|=\s*[%!]|\?$|\b(await|async)\b")
_NEEDS_NO_WORD = re.compile(r"%%time|%%capture(\s+--\S+)*\s*$|%(re)?load_ext\s+autoreload|%autoreload|%aimport")


@dataclass
class Cell:
    name: str
    code: str
    ranks: list[int] | None = None


@dataclass
class Program:
    """What a notebook has done to its ranks."""

    steps: list[Cell | str] = field(default_factory=list)  # between cells, statements that change the surroundings
    env: dict[str, str] = field(default_factory=dict)  # what must be set before Python starts
    lost: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    needs_cpu_side: bool = False
    private: PrivateValues = field(default_factory=PrivateValues)

    @property
    def has_cells(self) -> bool:
        return any(isinstance(step, Cell) for step in self.steps)

    def set_variable(self, name: str, value: str | None) -> None:
        if env_sync.is_the_sessions(name):
            self.lost.append(f"the variable {name}, which each rank has its own value of")
        elif value is None:
            self.steps.append(f"os.environ.pop({name!r}, None)")
        elif env_sync.is_read_at_start(name) and not self.has_cells:
            self.env[name] = value
        else:
            self.steps.append(f"os.environ[{name!r}] = {self.private.in_python(name, value)}")


def describe(name: str, kind: str, code: str) -> str:
    """Such as "cell 7, the failed cell that starts with x = 1"."""
    first = next((line.strip() for line in code.splitlines() if line.strip() and line.strip()[0] != "#"), "")
    return f"{name}{', ' if name else ''}the {kind} cell that starts with {first[:80]}"


def render(program: Program, backend: str, ranks_per_gpu: int = 1) -> tuple[str, list[str]]:
    """The script, and what it lacks."""
    futures, body, lost, number = set[str](), "", list(program.lost), 0
    for step in program.steps:
        if isinstance(step, str):
            body += f"\n{step}\n"
            continue
        number += 1
        begin = f"_begin_cell({number}{'' if step.ranks is None else ', on_all_ranks=False'})"
        body += f"\n# {step.name.capitalize()}\n{begin}\n{_text_of(step, futures, lost, program)}\n"
    # With both backends, torch takes barriers and objects to the CPU, so a script gets them only if it needs them.
    needs_cpu = program.needs_cpu_side or "async_save" in body or "cpu:gloo" in body
    chosen = backends.BOTH if backend == "nccl" and needs_cpu else backend
    sharing = _SHARING.format(each=ranks_per_gpu) if ranks_per_gpu > 1 else ""
    if sharing and backend == "nccl":
        sharing += _NCCL_SHARING.format(new=placement.for_shared_gpus("2.30", 0), old=placement.for_shared_gpus("2", 0))
    prologue = _PROLOGUE.format(
        futures="".join(sorted(futures)), sharing=sharing, setup=_SETUP[backend], backend=chosen
    )
    prologue += _DISPLAY * ("display(" in body) + LOAD_IN_PYTHON * (LOADER in body)
    return prologue + body + _EPILOGUE, list(dict.fromkeys(lost))


def _text_of(cell: Cell, futures: set[str], lost: list[str], program: Program) -> str:
    lines = _without_values(*_plain_python(cell, lost), program.private)
    if any(_SETS_A_VARIABLE.search(line) and LOADER not in line for line in lines):
        program.warnings.append(
            f"Check {cell.name} for secrets: it computes an environment variable, and that code is in the script."
        )
    tree = ast.parse("\n".join(lines))
    for node in [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]:
        futures.add(ast.unparse(node) + "\n")
        tree.body.remove(node)
        lines[node.lineno - 1] = ""
    called = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for name in sorted(called & {"input", "breakpoint", "dist.breakpoint", "pdb.set_trace"}):
        lost.append(f"the keyboard, which {name}() in {cell.name} needs; take that call out")
    lost += [f"IPython, which get_ipython() in {cell.name} needs"] if "get_ipython" in called else []
    text = "\n".join(lines)
    if not tree.body or (cell.ranks is None and not _LEAVES.search(text)):
        return text
    # From the tree, since indenting would change multi-line strings.
    if _LEAVES.search(text):
        attempt = ast.parse(_ENDS_THE_CELL).body[0]
        assert isinstance(attempt, ast.Try)
        attempt.body, tree.body = tree.body, [attempt]
    if cell.ranks is not None:
        tree.body = [ast.If(ast.parse(f"_rank in {cell.ranks}", mode="eval").body, tree.body, [])]
    return ast.unparse(tree)


def _without_values(tree: ast.Module, lines: list[str], private: PrivateValues) -> list[str]:
    """Moves the texts that the cell puts into `os.environ` to the private file."""
    pairs: list[tuple[ast.expr | None, ast.expr]] = []
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Subscript(owner, key)], value) if ast.unparse(owner).endswith("environ"):
                pairs.append((key, value))
            case ast.Call(function, [key, value]) if ast.unparse(function).endswith(("environ.setdefault", "putenv")):
                pairs.append((key, value))
            case ast.Call(function, arguments, keywords) if ast.unparse(function).endswith("environ.update"):
                pairs += [(ast.Constant(each.arg), each.value) for each in keywords]
                pairs += [p for a in arguments if isinstance(a, ast.Dict) for p in zip(a.keys, a.values, strict=True)]
    encoded = [line.encode() for line in lines]  # the tree counts bytes
    for name, text in sorted(pairs, key=lambda pair: (pair[1].lineno, pair[1].col_offset), reverse=True):
        match name, text:
            case ast.Constant(str(variable)), ast.Constant(str(secret)):
                first, last = text.lineno - 1, (text.end_lineno or text.lineno) - 1
                call = private.in_python(variable, secret).encode()
                encoded[first : last + 1] = [
                    encoded[first][: text.col_offset] + call + encoded[last][text.end_col_offset :]
                ]
    return [line.decode() for line in encoded]


def as_python(magic: str) -> str | None:
    """The statement that does what `%time`, `%env` or `%cd` does, where that is plain."""
    if timed := re.fullmatch(r"%time\s+(.*)", magic):
        return timed[1]
    if variable := assignment(magic):
        return "os.environ[{!r}] = {!r}".format(*variable)
    if moved := re.fullmatch(r"%cd\s+(?:-q\s+)?([\"']?)([^-\"'${}][^\"'${}]*?)\1\s*", magic):
        return f"os.chdir(os.path.expanduser({moved[2]!r}))" if moved[2][0] == "~" else f"os.chdir({moved[2]!r})"
    return None


def assignment(magic: str) -> tuple[str, str] | None:
    """The name and the value in a `%env` line."""
    found = re.fullmatch(r"%(?:set_)?env\s+(\w+)(?:\s*=\s*|\s+)([^${}]*?)\s*", magic)
    return (found[1], found[2]) if found else None


def _plain_python(cell: Cell, lost: list[str]) -> tuple[ast.Module, list[str]]:
    """Comments out what only IPython can run."""
    lines = textwrap.dedent(cell.code).strip("\n").split("\n")
    is_foreign = lines[0].startswith("%%") and lines[0].split()[0] not in ("%%time", "%%capture")
    for _ in range(0 if is_foreign else len(lines) + 1):
        try:
            compile("\n".join(lines), "<cell>", "exec", dont_inherit=True)
            return ast.parse("\n".join(lines)), lines
        except SyntaxError as error:
            index = min(len(lines), error.lineno or 1) - 1
            statement = lines[index].lstrip()
            indent = lines[index].removesuffix(statement)
            if statement.startswith("pass  # ") or not _ONLY_IPYTHON.search(statement):
                break
            python = as_python(statement)
            lines[index] = indent + (python or f"pass  # {statement.split()[0]}")  # the rest may hold a secret
            lost += [] if python or _NEEDS_NO_WORD.match(statement) else [f"{statement}, in {cell.name}"]
    lost.append(describe(cell.name, "IPython-only" if is_foreign else "unreadable", cell.code))
    return ast.parse(""), ["# Left out, since it needs IPython."]
