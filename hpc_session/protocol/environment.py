"""The notebook's variables, folder and `sys.path`, as the ranks are told of them."""

from msgspec import Struct


class Variable(Struct, frozen=True, array_like=True):
    """An environment variable that has changed in the notebook."""

    value: bytes | None  # None: it is unset
    at_launch: str  # a digest of its value when the session began, by which a node knows the notebook's from its own


class Autoreload(Struct):
    everything: bool
    modules: list[str]
    skipped: list[str]
    adds_names: bool
    patches_functions: bool  # if nothing else has changed, and so keeps the module's variables

    def covers(self, module: str) -> bool:
        return (self.everything or module in self.modules) and module not in self.skipped


class Environment(Struct, omit_defaults=True):
    """The notebook's, which the ranks follow."""

    cwd: bytes
    env: dict[str, Variable] = {}
    path_front: list[bytes] = []  # what was added to sys.path, before Python's own entries
    path_back: list[bytes] = []
    autoreload: Autoreload | None = None


class EnvUpdate(Struct, omit_defaults=True):
    now: Environment
    kernel: str  # another than before has attached, and the ranks follow only what it has changed since then
    at_attach: Environment | None = None
