"""`run`: sends a script, or a module's name, to the ranks."""

import os
import shlex
import tokenize
from collections.abc import Sequence
from pathlib import Path

from hpc_session.client.attachment import MAX_CODE, Attachment
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import cell_link, client_link, messages


def run(
    session: Attachment, target: str, arguments: Sequence[str], *, is_module: bool, shares: bool, is_fresh: bool
) -> None:
    if is_module and not all(part.isidentifier() for part in target.split(".")):
        raise HpcSessionError(
            f"{target[:100]} is not a module's name, such as pkg.train. For a file, leave -m out.", "usage"
        )
    path = Path(target).expanduser().absolute()
    source, first = ("", target) if is_module else (_read(path), str(path))
    script = cell_link.Script(source, [*map(os.fsencode, (first, *arguments))], is_module, shares)
    words = [*["-i"] * shares, *["-m"] * is_module, target, *arguments]
    if is_fresh:
        session.restart()
    session.call(script, action=client_link.UserAction("script", messages.printable(shlex.join(words))))


def _read(path: Path) -> str:
    try:
        with tokenize.open(path) as file:
            source = file.read(MAX_CODE + 1)
    except (OSError, SyntaxError, UnicodeError) as error:
        raise HpcSessionError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.", "file") from None
    if len(source) > MAX_CODE:
        raise HpcSessionError(f"{path} is over 8 MB. Is it the right file?", "limit")
    return source
