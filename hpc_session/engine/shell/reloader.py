"""Before a cell: reloads the modules that the notebook's `%autoreload` covers, and names the other changed ones."""

import sys
import traceback
from importlib.machinery import SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

from IPython.extensions import autoreload as extension

from hpc_session.engine import patches, sources
from hpc_session.protocol import environment
from hpc_session.settings import env_sync
from hpc_session.util.wording import some


class Reloader:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._users: set[str] = set()  # the files that aren't a library's
        self._told: dict[str, sources.Stamp] = {}
        self._sites = sources.sites()
        self._old_objects: dict[Any, Any] = {}
        self._patcher = extension.DeduperReloader() if hasattr(extension, "DeduperReloader") else None  # IPython 9
        patches.wrap(SourceFileLoader, "get_code", self._note)

    def _note(self, original: Any, loader: SourceFileLoader, name: str) -> Any:
        """As it is read: the user may edit it while the cell that imports it still runs."""
        sources.loaded[loader.path] = sources.stamp(loader.path)
        code = original(loader, name)
        if not sources.is_library(loader.path):
            self._users.add(loader.path)
            if self._patcher:
                self._patcher.source_by_modname[name] = loader.get_source(name)
        return code

    def check(self, autoreload: environment.Autoreload | None) -> list[str]:
        """Returns what the user must know."""
        sites, self._sites = self._sites, sources.sites()
        paths = sources.changed(list(self._users if sites == self._sites else sources.loaded))
        # Without a file, as in the middle of an editor's save, the module stays as it is.
        stamps = {path: stamp for path in paths if (stamp := sources.stamp(path)) or sources.is_library(path)}
        if not stamps:
            return []
        own, notes, edited, upgraded = env_sync.autoreload_of(self._shell), [], [], set()
        for name, module in list(sys.modules.items()):
            if (path := sources.file_of(module)) not in stamps or (own and own.covers(name)):
                continue
            if autoreload and autoreload.covers(name) and path in self._users:
                notes += self._reload(module, autoreload)
            elif self._told.get(path, ()) != stamps[path]:
                self._told[path] = stamps[path]
                edited += [name] if path in self._users else []
                upgraded |= set() if path in self._users else {name.partition(".")[0]}
        if edited:
            notes.append(
                f"{some(edited)} has changed on disk, but the ranks still run the code that they imported. Use "
                "`%load_ext autoreload` and `%autoreload 2` in the notebook, or `%hpc_ddp restart`."
            )
        if upgraded:
            notes.append(
                f"The installed {some(sorted(upgraded))} has changed, but the ranks still run the version that they "
                "imported. `%hpc_ddp restart` loads the new one."
            )
        return notes

    def _reload(self, module: ModuleType, autoreload: environment.Autoreload) -> list[str]:
        if self._patcher and autoreload.patches_functions:
            stamp = sources.stamp(path := sources.file_of(module))
            if self._patcher.maybe_reload_module(module):
                sources.loaded[path] = stamp
                return []
        name, before, new = module.__name__, set(vars(module)), SimpleNamespace(user_ns={})
        try:
            extension.superreload(module, old_objects=self._old_objects, shell=new if autoreload.adds_names else None)
        except Exception as error:
            problem = "".join(traceback.format_exception_only(error)).rstrip()
            return [f"The autoreload of {name} failed, so the ranks still run its old code:\n{problem}"]
        for added in new.user_ns.keys() - before - self._shell.user_ns.keys():  # never over a variable of the cells
            self._shell.user_ns[added] = new.user_ns[added]
        return []
