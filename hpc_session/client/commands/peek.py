"""`peek`: a value from ranks that may be busy."""

from typing import Any

import msgspec

from hpc_session.client import link
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import client_link, messages, rank_link
from hpc_session.protocol.timeouts import TO_PEEK
from hpc_session.storage import records
from hpc_session.util.units import parse_ranks
from hpc_session.util.wording import name_ranks

LIMIT = 32 << 20  # for all ranks together
_LONGEST_EXPRESSION = 100_000


class ReprText(str):
    """The repr of a value that can't travel."""

    __repr__ = str.__str__


def peek(record: records.Record, expression: str, rank: str, as_text: bool = False) -> Any:
    """For several ranks, a list."""
    expression = messages.printable(expression.strip())
    if len(expression) > _LONGEST_EXPRESSION:
        raise HpcSessionError(
            f"This expression has over {_LONGEST_EXPRESSION} characters. Define a function on the ranks.", "limit"
        )
    try:
        compile(expression, "<peek>", "eval")
    except (SyntaxError, ValueError) as error:
        raise HpcSessionError(
            f"peek takes one expression, such as losses[-5:], and got {expression!r:.100}: {error}.", "usage"
        ) from None
    size = len(link.ask(record, client_link.GetEngines(), client_link.EngineList).identities)
    try:
        ranks = parse_ranks(rank, size)
    except ValueError as error:
        raise HpcSessionError(f"--rank {rank[:100]}: {error}.", "usage") from None
    question = client_link.Ask(rank_link.Peek(expression, LIMIT // len(ranks), as_text), ranks, TO_PEEK + 1)
    answers = link.ask(record, question, client_link.Answers)
    if answers.missing:
        kind, why = first = next(iter(answers.missing.values()))
        who = name_ranks(number for number, reason in answers.missing.items() if reason == first)
        silent = (
            f"no answer came within {TO_PEEK} s. Its GPU, or a call that holds Python's lock, may be busy. Try again"
        )
        raise HpcSessionError(f"Cannot peek on {who}: {silent if kind == 'no_answer' else why.rstrip('.')}.", kind)
    values = [_value(msgspec.convert(answers.values[number], rank_link.Peeked)) for number in ranks]
    return values[0] if rank.strip().isdecimal() else values


def _value(peeked: rank_link.Peeked) -> Any:
    from hpc_session.values import functions, serialization

    if not peeked.sizes:
        return ReprText(peeked.text)
    values, needs = serialization.unpack(bytearray(peeked.data), peeked.sizes)
    functions.supply(needs, {})
    return values["value"]
