"""Makes one script of the rank cells, which trains as they did. Pure."""

import ast
import re
import textwrap

from hpc_session.client.commands.export.private_values import LOADER, PrivateValues
from hpc_session.client.commands.export.program import ExportedCell, Program, describe
from hpc_session.schedulers import placement
from hpc_session.util import backends, templates

_SETUP = {
    "nccl": 'device = torch.device("cuda", local_rank)\ntorch.cuda.set_device(device)',
    "gloo": 'device = torch.device("cpu")',
}
_ENDS_THE_CELL = "try:\n    pass\nexcept SystemExit as _leaving:\n    if _leaving.code:\n        raise"
_LEAVES = re.compile(r"\b(exit|quit)\(|SystemExit")
_SETS_A_VARIABLE = re.compile(r"environ(\[.*\][^=!<>]*=[^=]|\.(update|setdefault)\b|\s*\|=)|putenv\(")
_ONLY_IPYTHON = re.compile(r"^[%!?]|=\s*[%!]|\?$|\b(await|async)\b")
_NEEDS_NO_WORD = re.compile(r"%%time|%%capture(\s+--\S+)*\s*$|%(re)?load_ext\s+autoreload|%autoreload|%aimport")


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
    sharing = templates.render("export-shared-gpus.py.in", each=ranks_per_gpu) if ranks_per_gpu > 1 else ""
    if sharing and backend == "nccl":
        sharing += templates.render(
            "export-shared-nccl.py.in", new=placement.for_shared_gpus("2.30", 0), old=placement.for_shared_gpus("2", 0)
        )
    prologue = templates.render(
        "export-prologue.py.in",
        futures="".join(sorted(futures)),
        sharing=sharing,
        setup=_SETUP[backend],
        backend=chosen,
    )
    prologue += templates.render("export-display.py.in") * ("display(" in body)
    prologue += templates.render("export-private-value.py.in") * (LOADER in body)
    return prologue + body + templates.render("export-epilogue.py.in"), list(dict.fromkeys(lost))


def _text_of(cell: ExportedCell, futures: set[str], lost: list[str], program: Program) -> str:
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


def _plain_python(cell: ExportedCell, lost: list[str]) -> tuple[ast.Module, list[str]]:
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
