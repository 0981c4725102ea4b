"""The loops of a function, read from its bytecode, and the places where their bodies end. Pure."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType, FrameType

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_ATTR")
_NEVER_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


@dataclass(frozen=True)
class Loop:
    """All are offsets."""

    code: CodeType
    start: int  # where its backward jumps lead
    end: int
    test: int  # where the next iteration is decided. Before Python 3.14, a `while` repeats its condition at the end
    fetch: int | None  # where a `for` asks its iterator
    protected: frozenset[int]  # the part of its body from which the body itself catches KeyboardInterrupt

    def holds(self, code: CodeType, offset: int) -> bool:
        return code is self.code and self.start <= offset <= self.end


def _without_handlers(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    """Since Python 3.12, an `except` block ends with a backward jump that makes no loop."""
    index, reached, pending = {each.offset: at for at, each in enumerate(instructions)}, set(), [0]
    while pending:
        if (at := pending.pop()) not in reached and at < len(instructions):
            reached.add(at)
            pending += [index[instructions[at].argval]] if instructions[at].opcode in _JUMPS else []
            pending += [] if instructions[at].opname.startswith(_NEVER_FALL_THROUGH) else [at + 1]
    return [instructions[at] for at in sorted(reached)]


def _catching_interrupts(code: CodeType, instructions: list[dis.Instruction]) -> list[range]:
    def catches(handler: int) -> bool:
        clauses = (each for each in instructions if each.offset >= handler)
        names = itertools.takewhile(lambda each: each.opname not in ("RERAISE", "WITH_EXCEPT_START"), clauses)
        return any(each.argval == "KeyboardInterrupt" for each in names)

    entries = dis.Bytecode(code).exception_entries if "KeyboardInterrupt" in code.co_names else []  # type: ignore[attr-defined]
    return [range(entry.start, entry.end) for entry in entries if catches(entry.target)]


def _condition_at_end(body: list[dis.Instruction]) -> list[dis.Instruction]:
    """The last instructions of a loop that stand above its first in the source."""

    def line(each: dis.Instruction) -> int:
        return (each.positions and each.positions.lineno) or 0

    return list(itertools.takewhile(lambda each: line(each) < line(body[0]), body[::-1]))


@functools.lru_cache(maxsize=256)
def loops_of(code: CodeType, _identity: int) -> list[Loop]:
    """Innermost first. Equal code objects may be different ones, so the cache needs its id too."""
    instructions = list(dis.get_instructions(code))
    ordinary, catching, ends = _without_handlers(instructions), _catching_interrupts(code, instructions), {}
    for each in ordinary:
        if each.opcode in _JUMPS and each.argval <= each.offset and not each.opname.endswith("NO_INTERRUPT"):
            ends[each.argval] = each.offset
    found = []
    for start, end in ends.items():
        body = [each for each in ordinary if start <= each.offset <= end and each.opname != "EXTENDED_ARG"]
        condition = _condition_at_end(body)
        fetch = body[0].offset if body[0].opname == "FOR_ITER" else None
        test = start if fetch is not None else min((each.offset for each in condition), default=start)
        is_around = any(test in each for each in catching)
        protected = (
            frozenset() if is_around else frozenset(at for each in catching for at in each if start <= at <= end)
        )
        found.append(Loop(code, start, end, test, fetch, protected))
    return sorted(found, key=lambda loop: loop.end - loop.start)


def enclosing(stack: Iterable[FrameType]) -> list[tuple[FrameType, Loop]]:
    """The loops that a stack is in, innermost first. A generator's are the last: outer ones see only its yields."""
    found: list[tuple[FrameType, Loop]] = []
    for frame in stack:
        code = frame.f_code
        own = [(frame, loop) for loop in loops_of(code, id(code)) if loop.holds(code, frame.f_lasti)]
        found += own
        if own and code.co_flags & inspect.CO_GENERATOR:
            break
    return found


def assigned(code: CodeType, start: int, end: int, by_adding: bool) -> set[str]:
    """The global names, and last parts of dotted ones, between these offsets. `by_adding`: only as in `step += 1`."""
    instructions = [each for each in dis.get_instructions(code) if start <= each.offset < end]
    plain = [each for each in instructions if each.opname not in ("SWAP", "EXTENDED_ARG")]
    return {
        store.argval
        for before, store in itertools.pairwise(plain)
        if store.opname in _STORES and (not by_adding or (before.opname, before.argrepr[:1]) == ("BINARY_OP", "+"))
    }
