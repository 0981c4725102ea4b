"""The steps of Python's exit that matter to the user, for a rank that exits and for a script that ends."""

import ctypes
import gc
import io
import sys
import time
from typing import Any

from hpc_session.engine import faults, user_threads


def join_threads(spared: set[Any]) -> None:
    """Those that Python would wait for. It polls, so that the stop button can end the wait."""
    while user_threads.awaited_at_exit() - spared:
        time.sleep(0.02)


def finish_files(close: bool) -> None:
    """A wrapper, such as gzip's, must write its end before the file under it closes."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    own = {id(each) for stream in (sys.stdout, sys.stderr) for each in (stream, getattr(stream, "buffer", None))}
    flushed = io.TextIOWrapper | io.BufferedWriter
    files = [each for each in objects if type(each) in kinds]
    for file in sorted(files, key=lambda file: (not isinstance(file, io.TextIOBase), type(file).__module__ == "_io")):
        try:
            if not (close or isinstance(file, flushed)) or isinstance(file, io.RawIOBase) or file.closed:
                continue
            if close and id(file) not in own and file.writable():
                file.close()
            elif isinstance(file, flushed):
                file.flush()
        except ValueError:  # it is detached
            continue
        except Exception as error:
            faults.log(f"Could not finish writing a {type(file).__name__}: {error}\n")
    ctypes.CDLL(None).fflush(None)
