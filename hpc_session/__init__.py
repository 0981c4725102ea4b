"""Many GPUs from a notebook. The names in `__all__` are the public API; every submodule is private."""

from typing import TYPE_CHECKING, Any

from hpc_session.errors import CellError, HpcSessionError, ItemError

if TYPE_CHECKING:
    from hpc_session.client.api import attach, current, restore, start
    from hpc_session.client.session import Session
    from hpc_session.digits import load_digits
    from hpc_session.engine.framework_adapters import adapt_frameworks
    from hpc_session.engine.saving.offline import load

__version__ = "0.2.0"
__all__ = [
    "CellError",
    "HpcSessionError",
    "ItemError",
    "Session",
    "__version__",
    "adapt_frameworks",
    "attach",
    "current",
    "load",
    "load_digits",
    "restore",
    "start",
]

# Loaded on first use: agents, the shell command and the Jupyter server import this package too.
_HOMES = {
    "Session": "client.session",
    "adapt_frameworks": "engine.framework_adapters",
    "attach": "client.api",
    "current": "client.api",
    "start": "client.api",
    "restore": "client.api",
    "load": "engine.saving.offline",
    "load_digits": "digits",
}


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    from hpc_session.ui import magics

    magics.load(shell)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": "hpc_session.ui.server_extension"}]
