"""A contract for import-linter. Imports alone don't show a private name, since most are attributes."""

import ast
import re
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output

PACKAGE = Path(__file__).parents[2] / "hpc_session"
# The contract is about torch and the frameworks, which change fast.
_OF_PYTHON = "_exit _getframe _current_frames _io _run_exitfuncs _threading_atexits _DummyThread _worker"
_OF_PYTHON += " _set_running_loop _collections_abc"
_OF_JUPYTER = "_recv_callback _reloader _model_name _ipython_display_"
_OURS = "_hint _entries _secret _hpc_session_value"
_ENDS_OF_NAMES = "_reply _sdp _sdp_enabled _VISIBLE_DEVICES _ALLOC_FAILED _socket_power"
_ALLOWED = {*f"{_OF_PYTHON} {_OF_JUPYTER} {_OURS} {_ENDS_OF_NAMES}".split()}


def _is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in _ALLOWED


def _defined(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def _used(tree):
    """With their lines. A text counts, since `getattr` and our patches take names as texts."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, name) | ast.alias(name) | ast.ImportFrom(str(name)) | ast.Constant(str(name)):
                if re.fullmatch(r"[\w.]+", name):
                    yield from ((node.lineno, part) for part in name.split("."))


def foreign_private_names(source):
    """Those that this module uses and does not define."""
    tree = ast.parse(source)
    own = set(_defined(tree))
    return sorted({(line, name) for line, name in _used(tree) if _is_private(name) and name not in own})


class PrivateNames(Contract):
    allowed = fields.StringField()

    def check(self, graph, verbose):
        allowed = PACKAGE.parent.joinpath(*self.allowed.split("."))
        found = [
            f"{path.relative_to(PACKAGE.parent)}:{line}: {name}"
            for path in sorted(PACKAGE.rglob("*.py"))
            if not path.is_relative_to(allowed)
            for line, name in foreign_private_names(path.read_text())
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)
