"""Keeps variables' values and set-up commands out of an export's scripts. A name doesn't tell what is secret. Pure."""

import itertools
import shlex

LOADER = "_hpc_session_value"


class PrivateValues:
    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self._values: dict[str, str] = {}

    def _key(self, name: str, value: str) -> str:
        """A variable may have several values, one after the other."""
        self.names[name] = None
        stem = "HPC_DDP_" + "".join(c if c.isascii() and c.isalnum() else "_" for c in name)
        keys = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
        return next(key for key in keys if self._values.setdefault(key, value) == value)

    def in_python(self, name: str, value: str) -> str:
        """An expression for the value."""
        return f"{LOADER}({name!r}, {self._key(name, value)!r})"

    def in_shell(self, name: str, value: str) -> str:
        """A line that exports it."""
        return f'export {name}="${{{self._key(name, value)}-${{{name}?is in no .env file, and not set}}}}"\n'

    def command(self, text: str) -> str:
        """One that runs this set-up command."""
        return f'eval "${{{self._key("SETUP", text)}?}}" # see the .env file beside this script'

    def text(self) -> str:
        return "".join(f"{key}={shlex.quote(value)}\n" for key, value in self._values.items())
