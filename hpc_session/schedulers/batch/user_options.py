"""Reads the scheduler's options that the user has given, by --extra or as directives."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request


def extra_arguments(request: Request) -> list[str]:
    """`--extra "-l a=b"` is two arguments, and `--extra "--comment=a b"` is one."""
    arguments: list[str] = []
    for text in request.extra:
        try:
            words = [text] if re.match(r"--[\w-]+=(?!.*\s-)[^'\"]", text) else shlex.split(text)
        except ValueError as error:
            raise HpcSessionError(f"--extra {text}: {error}. Check its quotes.", "usage") from None
        arguments += words
    if arguments and not arguments[0].startswith("-"):
        raise HpcSessionError(f"--extra {arguments[0]} is not an option. Write it as in --extra=--exclusive.", "usage")
    return arguments


def users_words(request: Request, prefix: str) -> list[str]:
    """Those of `directives` and of --extra."""
    words = [word.strip("'\"") for text in request.directives for word in text.removeprefix(prefix).split()]
    return words + extra_arguments(request)


def values_after(option: str, words: Sequence[str]) -> list[str]:
    """The values of a short option, as in `-l a=b` and `-la=b`, or of a long one, also as in `--name=b`."""
    joined = f"{option}=" if option.startswith("--") else option
    values = [after for word, after in pairwise(words) if word == option]
    return values + [word.removeprefix(joined) for word in words if word.startswith(joined) and word != option]


def resource_names(words: Sequence[str]) -> set[str]:
    """Those in qsub's `-l a=1,b=2`."""
    return {item.partition("=")[0] for value in values_after("-l", words) for item in value.split(",")}
