"""Lets a process that is started by spawn or forkserver, such as a loader's worker, use the cells' classes.

Those are pickled by name, and the new process has no file to find them in.
"""

import io
import pickle
import sys
from multiprocessing import context, reduction
from typing import Any

import cloudpickle

from hpc_session.values import functions


class _SpawnPickler(cloudpickle.Pickler):  # type: ignore[misc]
    definitions: list[Any]

    def reducer_override(self, value: Any) -> Any:
        self.definitions += [value] * functions.is_of_a_cell(value)
        return super().reducer_override(value)


def _arrive(data: bytes) -> Any:
    """It and what it uses get their names too, so that the process can send instances back."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    for each in unpickler.load():
        functions.namespace().setdefault(each.__qualname__, each)
    return value


def _by_value(_: pickle.Pickler, value: Any) -> Any:
    if not (context.get_spawning_popen() and functions.is_of_a_cell(value)) or _is_run_again():
        return NotImplemented
    pickler = _SpawnPickler(file := io.BytesIO())
    pickler.definitions = []
    pickler.dump(value)
    pickler.dump(list(pickler.definitions))
    return _arrive, (file.getvalue(),)


def _is_run_again() -> bool:
    """Whether the new process imports the main program, as it does a script."""
    main = sys.modules["__main__"]
    name = getattr(main.__spec__, "name", "")
    return not name.endswith("__main__") if name else hasattr(main, "__file__")


def install() -> None:
    reduction.ForkingPickler.reducer_override = _by_value  # type: ignore[method-assign]
