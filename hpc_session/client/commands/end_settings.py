"""What a user can change about a session's end while it runs: its timeouts, and its before-end cell."""

import ast
import textwrap
from collections.abc import Mapping
from typing import Any

from hpc_session.client import link
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import messages
from hpc_session.protocol.request import CHANGEABLE, flag
from hpc_session.settings.options import convert
from hpc_session.storage import records
from hpc_session.util.units import format_duration
from hpc_session.util.wording import join


def set_timeouts(record: records.Record, options: Mapping[str, Any]) -> dict[str, int | None]:
    changes = convert(options)
    if fixed := [flag(key) for key in changes if key not in CHANGEABLE]:
        raise HpcSessionError(f"{fixed[0]} is fixed at the start. Only {join(map(flag, CHANGEABLE))} can be changed.")
    if margin := changes.get("end_margin"):
        with link.Link(record) as asker:
            left = asker.snapshot().seconds_left
        if left is not None and margin >= left:
            raise HpcSessionError(
                f"Only {format_duration(left)} is left, so this margin would end the session now. Lower it."
            )
    return link.ask(record, messages.SetTimeouts(changes), messages.Timeouts).values


def describe_timeouts(values: Mapping[str, int | None]) -> str:
    return ", ".join(f"{flag(key)} {format_duration(value) if value else 'off'}" for key, value in values.items())


def register(record: records.Record, code: messages.BeforeEnd) -> str:
    """Returns what to tell the user."""
    code.source = code.source if _has_statements(code) else ""
    reply = link.ask(record, code, messages.Registered)
    if not code.source:
        return "No before-end cell is registered now."
    text = (
        f"This cell will run before the session ends{', in place of the earlier one' if reply.has_replaced else ''}, "
        f"for up to {format_duration(reply.seconds)}."
    )
    if reply.due_in is None:
        return text
    if not reply.due_in:
        return f"{text} The time limit is so near that this happens now."
    return f"{text} Because of the time limit, that is in {format_duration(reply.due_in)} at the latest."


def _has_statements(code: messages.BeforeEnd) -> bool:
    """A typo must show now, and not in the night."""
    from IPython.core.inputtransformer2 import TransformerManager

    source = textwrap.dedent(code.source)
    try:
        python = TransformerManager().transform_cell(source)
        compile(python, "<before-end cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError as error:
        line = code.first_line - 1 + (error.lineno or 1) + len(source) - len(source.lstrip("\n"))
        raise HpcSessionError(f"The cell was not registered: SyntaxError at line {line}: {error.msg}.") from None
    return bool(ast.parse(python).body)
