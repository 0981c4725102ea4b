"""Runs a script or a module as Python would: as `__main__`, with its own arguments and its current code."""

import contextlib
import gc
import importlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from hpc_session.engine import frames, sources
from hpc_session.engine.groups.group import Group
from hpc_session.engine.scripts import script_exit
from hpc_session.engine.scripts.process_state import ProcessState
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import cell_link
from hpc_session.storage import mirrors
from hpc_session.util.wording import some

_LIGHT = ModuleType | FunctionType | type | int | float | str
_CONFIGURED_ONCE = {"absl", "loguru"}  # small libraries that keep flags or sinks, and can be imported again
_OF_THE_PROGRAM = ("__file__", "__spec__", "__package__")


class Scripts:
    def __init__(self, namespace: dict[str, Any], group: Group) -> None:
        self._namespace, self._group = namespace, group
        self._settings, self._preloaded = ProcessState(group.device), set(sys.modules)
        self._has_run = False

    def run_script(self, script: cell_link.Script, cwd: bytes) -> None:
        argv = list(map(os.fsdecode, script.argv))
        argv[0] = mirrors.find(argv[0])
        folder = os.fsdecode(cwd) if script.is_module else os.path.dirname(argv[0])
        with (
            contextlib.chdir(cwd),
            _arguments(argv, folder),
            self._current_modules(folder, keeps_new=script.shares_variables),
        ):
            if script.shares_variables:
                self._among_the_cells(script, argv)
            else:
                self._on_its_own(script, argv)
        if not script.shares_variables:
            self._free_memory()

    def _among_the_cells(self, script: cell_link.Script, argv: list[str]) -> None:
        before = {name: self._namespace[name] for name in _OF_THE_PROGRAM if name in self._namespace}
        try:
            exec(_load(script, argv, self._namespace), self._namespace)
        except SystemExit as leaving:
            if leaving.code:
                raise
        finally:
            for name in _OF_THE_PROGRAM:
                self._namespace.pop(name, None)
            self._namespace.update(before)

    def _on_its_own(self, script: cell_link.Script, argv: list[str]) -> None:
        main, cells_main = ModuleType("__main__"), sys.modules["__main__"]
        had_subgroups = bool(self._group.creation.subgroups())
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main  # the second is its name in a spawned process
        try:
            with self._settings.as_at_start(), script_exit.ending_helpers(), script_exit.as_at_exit():
                try:
                    exec(_load(script, argv, vars(main)), vars(main))
                except SystemExit as leaving:
                    if leaving.code:
                        raise
        except Exception as error:
            if self._has_run and re.search("regist|already|cannot set", str(error.args[:1])):
                error.add_note("If a library has kept this from an earlier run, use `%hpc_ddp run --fresh`.")
            raise
        finally:
            sys.modules["__main__"] = sys.modules["__mp_main__"] = cells_main
            self._has_run = True
        # After a failure, the variables stay for the debugger.
        modules = [main, *self._users_modules().values()]
        if patched := _patched_by(modules):
            print(
                f"This script has replaced {some(patched, 3)}, which stays so for later cells and runs. Use "
                "`%hpc_ddp run --fresh` for the next.",
                file=sys.stderr,
            )
        for module in () if patched else modules:
            _drop_data(module)
        self._group.after_script(drops_subgroups=not had_subgroups)

    def _users_modules(self) -> dict[str, ModuleType]:
        """Those that can be imported a second time: a package with compiled code can't."""
        modules = {name: each for name, each in list(sys.modules.items()) if name not in self._preloaded}
        files = {name: path for name, each in modules.items() if (path := sources.file_of(each))}
        fixed = [n for n, path in files.items() if sources.is_library(path) or path.endswith(tuple(EXTENSION_SUFFIXES))]
        own = {n.partition(".")[0] for n in files} - {n.partition(".")[0] for n in (*fixed, *self._preloaded)}
        return {name: each for name, each in modules.items() if name.partition(".")[0] in own}

    @contextlib.contextmanager
    def _current_modules(self, folder: str, keeps_new: bool) -> Iterator[None]:
        """The script imports the user's modules afresh, and the cells keep theirs."""
        shadowed = _shadowed_by(folder) | _CONFIGURED_ONCE

        def replaceable() -> dict[str, ModuleType]:
            return self._users_modules() | {n: m for n, m in sys.modules.items() if n.partition(".")[0] in shadowed}

        of_cells, stamps = replaceable(), dict(sources.loaded)
        for name in of_cells:
            del sys.modules[name]
        importlib.invalidate_caches()
        try:
            yield
        finally:
            for name in replaceable():
                if not keeps_new or name.partition(".")[0] in shadowed:
                    del sys.modules[name]
            returning = {name: module for name, module in of_cells.items() if name not in sys.modules}
            sys.modules.update(returning)
            paths = stamps.keys() & map(sources.file_of, returning.values())
            sources.loaded.update({path: stamps[path] for path in paths})

    def _free_memory(self) -> None:
        gc.collect()
        if self._group.on_gpu:
            torch.cuda.synchronize(self._group.device)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._group.device)


@contextlib.contextmanager
def _arguments(argv: list[str], folder: str) -> Iterator[None]:
    before = sys.argv, list(sys.path)
    sys.argv = argv
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv, sys.path[:] = before


def _shadowed_by(folder: str) -> set[str]:
    """The imported libraries that a module beside the script takes the place of, as a datasets.py does."""
    beside = {module.name for module in pkgutil.iter_modules([folder])} - sys.stdlib_module_names - {"hpc_session"}
    files = {name: sources.file_of(sys.modules.get(name)) for name in beside}
    return {
        name for name, file in files.items() if sources.is_library(file) and not file.startswith(f"{folder}/{name}")
    }


def _load(script: cell_link.Script, argv: list[str], variables: dict[str, Any]) -> CodeType:
    source = script.source
    if script.is_module:
        spec = _find(argv[0])
        argv[0], source = spec.origin, spec.loader.get_source(spec.name)
        variables.update(__spec__=spec, __package__=spec.parent)
    variables["__file__"] = argv[0]
    return compile(source, frames.register(argv[0], source), "exec", dont_inherit=True)


def _find(name: str) -> Any:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # it is one that the package imports
            raise
        spec = None
    if spec is None:
        raise HpcSessionError(f"There is no module {name}, in {os.getcwd()} or on sys.path. Check its name.", "file")
    return spec if spec.submodule_search_locations is None else _find(f"{name}.__main__")


def _patched_by(modules: list[ModuleType]) -> list[str]:
    """The functions and methods of libraries that code from these modules has taken the place of."""
    spaces, found = {id(vars(module)) for module in modules}, []
    libraries = [(name, each) for name, each in list(sys.modules.items()) if sources.is_library(sources.file_of(each))]
    for name, library in libraries:
        variables = list(object.__getattribute__(library, "__dict__").items())
        classes = [(key, part) for key, part in variables if issubclass(type(part), type)]
        own = [(key, vars(part)) for key, part in classes if vars(part).get("__module__") == name]
        variables += [(f"{key}.{method}", part) for key, members in own for method, part in members.items()]
        found += [
            f"{name}.{key}" for key, part in variables if type(part) is FunctionType and id(part.__globals__) in spaces
        ]
    return found


def _drop_data(module: ModuleType) -> None:
    """A library may still hold one of its functions, and through that all of its variables."""
    variables = vars(module) if type(module) is ModuleType else {}
    for name in reversed(list(variables)):
        if not name.startswith("__") and not issubclass(type(variables[name]), _LIGHT):
            del variables[name]
