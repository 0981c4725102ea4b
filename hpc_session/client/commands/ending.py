"""A session's end, as the user sees it: `stop`, the timeouts that `set` changes, and the before-end cell."""

import ast
import textwrap
import time
from collections.abc import Mapping
from typing import Any

from hpc_session.client import frontend, link, registry
from hpc_session.client.attachment import Attachment, CellRequest
from hpc_session.client.commands import fetching, wait
from hpc_session.errors import HpcSessionError, Interrupted
from hpc_session.protocol import cell_link, client_link, rank_link
from hpc_session.protocol.request import CHANGEABLE, flag
from hpc_session.settings.options import convert
from hpc_session.storage import records, saves
from hpc_session.util.units import format_duration
from hpc_session.util.wording import join


def stop(record: records.Record, now: bool) -> None:
    """Shows how the ranks' work was ended. Raises if the before-end cell has failed, after the GPUs are given back."""
    was_live, began = records.is_live(record), time.time()
    if was_live and (records.reload(record) or record).job_id and not now:
        fetching.require_room(record)
    try:
        registry.stop(record, now=now)
    except KeyboardInterrupt:
        raise Interrupted(f"Session {record.name} goes on ending. `stop --now` ends it without saving.") from None
    if was_live:
        if epilogue := (records.reload(record) or record).epilogue:
            frontend.say(epilogue)
        made = [save for save in saves.of_session(record) if save.manifest.created > began]
        if made:
            frontend.say(link.saved(record))
        wait.show_before_end(record, frontend.Screen())


def set_timeouts(record: records.Record, options: Mapping[str, Any]) -> dict[str, int | None]:
    changes = convert(options)
    if fixed := [flag(key) for key in changes if key not in CHANGEABLE]:
        raise HpcSessionError(
            f"{fixed[0]} is fixed at the start. Only {join(map(flag, CHANGEABLE))} can be changed.", "usage"
        )
    if margin := changes.get("end_margin"):
        with link.Link(record) as asker:
            left = asker.ask(client_link.GetSnapshot(), client_link.Status).until_limit
        if left is not None and margin >= left:
            raise HpcSessionError(
                f"Only {format_duration(left)} is left, so this margin would end the session now. Lower it.", "usage"
            )
    return link.ask(record, client_link.SetTimeouts(changes), client_link.Timeouts).values


def describe_timeouts(values: Mapping[str, int | None]) -> str:
    return ", ".join(f"{flag(key)} {format_duration(value) if value else 'off'}" for key, value in values.items())


def register(session: Attachment, order: CellRequest) -> None:
    assert isinstance(order.work, cell_link.Code)
    session.send_sources()
    code = rank_link.BeforeEnd(order.work.source, order.work.first_line, order.ranks, order.show)
    frontend.say(_register(session.record, code))


def _register(record: records.Record, code: rank_link.BeforeEnd) -> str:
    code.source = code.source if _has_statements(code) else ""
    reply = link.ask(record, code, client_link.Registered)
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


def _has_statements(code: rank_link.BeforeEnd) -> bool:
    """A typo must show now, and not in the night."""
    from IPython.core.inputtransformer2 import TransformerManager

    source = textwrap.dedent(code.source)
    try:
        python = TransformerManager().transform_cell(source)
        compile(python, "<before-end cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError as error:
        line = code.first_line - 1 + (error.lineno or 1) + len(source) - len(source.lstrip("\n"))
        raise HpcSessionError(
            f"The cell was not registered: SyntaxError at line {line}: {error.msg}.", "usage"
        ) from None
    return bool(ast.parse(python).body)
