"""The operations on the files in a save's folder. A rank does them itself, or has the coordinator do them."""

import os
import re
import shutil
from pathlib import Path

from hpc_session.protocol.save_format import MANIFEST
from hpc_session.protocol.save_link import FileCall, FileReply

DRAFT = "-manifest"  # the end of its name
OWN_FILE = re.compile(r"[0-9a-f]{12}-[\w.-]+|\.session-[\w.-]+")  # all that a save's folder holds, but its manifest


def perform(call: FileCall) -> FileReply:
    try:
        return _perform(call, Path(call.folder))
    except OSError as error:
        return FileReply(call.number, error=error.strerror or repr(error))


def _perform(call: FileCall, folder: Path) -> FileReply:
    path, reply = folder / call.name, FileReply(call.number)
    if call.action != "free" and call.name != MANIFEST and not OWN_FILE.fullmatch(call.name):
        return FileReply(call.number, error=f"{call.name!r:.100} is not the name of a save's file")
    match call.action:
        case "read":
            with path.open("rb") as file:
                file.seek(call.offset)
                reply.data = file.read(call.size)
        case "write":
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(call.offset)
                file.write(call.data)
        case "sync":
            _sync(path)
        case "size":
            reply.size = path.stat().st_size
        case "publish":  # only if its draft is still there. Deleting that is how a save is given up
            with path.open("r+b") as file:
                file.write(call.data)
            _sync(path)
            path.replace(folder / MANIFEST)
            _sync(folder)
        case "free":
            folder.mkdir(mode=0o700, exist_ok=True)
            reply.size = shutil.disk_usage(folder).free
    return reply


def _sync(path: Path) -> None:
    """A quota may show only now. And older saves are deleted on the strength of this one."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
