"""The loops of a function, read from its bytecode, and the places where their bodies end. Pure."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_GLOBAL_STORES = ("STORE_NAME", "STORE_GLOBAL")
_STORES = (*_GLOBAL_STORES, "STORE_ATTR")
_NEVER_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


@dataclass(frozen=True)
class Loop:
    """All are offsets."""

    code: CodeType
    start: int  # where its backward jumps lead
    end: int
    heads: frozenset[int]  # where a trace function sees that the body has ended
    fetch: int | None  # where a `for` asks its iterator
    protected: frozenset[int]  # the part of its body from which the body itself catches KeyboardInterrupt

    def holds(self, code: CodeType, offset: int) -> bool:
        return code is self.code and self.start <= offset <= self.end


def _by_handler_depth(code: CodeType, instructions: list[dis.Instruction]) -> Iterator[list[dis.Instruction]]:
    """The ordinary code, then its handlers', and so on. Since Python 3.12, a handler's jump back makes no loop."""
    index, reached, pending = {each.offset: at for at, each in enumerate(instructions)}, set[int](), [0]
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    while pending:
        own = set()
        while pending:
            if (at := pending.pop()) not in reached and at < len(instructions):
                reached.add(at)
                own.add(at)
                pending += [index[instructions[at].argval]] if instructions[at].opcode in _JUMPS else []
                pending += [] if instructions[at].opname.startswith(_NEVER_FALL_THROUGH) else [at + 1]
        yield [instructions[at] for at in sorted(own)]
        pending = [index[each.target] for each in entries if index.get(each.start) in own]


def _catching_interrupts(code: CodeType, instructions: list[dis.Instruction]) -> list[range]:
    def catches(handler: int) -> bool:
        clauses = (each for each in instructions if each.offset >= handler)
        names = itertools.takewhile(lambda each: each.opname not in ("RERAISE", "WITH_EXCEPT_START"), clauses)
        return any(each.argval == "KeyboardInterrupt" for each in names)

    entries = dis.Bytecode(code).exception_entries if "KeyboardInterrupt" in code.co_names else []  # type: ignore[attr-defined]
    return [range(entry.start, entry.end) for entry in entries if catches(entry.target)]


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _condition_at_end(body: list[dis.Instruction]) -> list[dis.Instruction]:
    """The last instructions of a loop that stand above its first in the source."""
    return list(itertools.takewhile(lambda each: _line(each) < _line(body[0]), body[::-1]))


@functools.lru_cache(maxsize=256)
def loops_of(code: CodeType, _identity: int) -> list[Loop]:
    """Innermost first. Equal code objects may be different ones, so the cache needs its id too."""
    instructions = list(dis.get_instructions(code))
    catching = _catching_interrupts(code, instructions)
    found = [loop for part in _by_handler_depth(code, instructions) for loop in _loops_in(code, part, catching)]
    return sorted(found, key=lambda loop: loop.end - loop.start)


def _loops_in(code: CodeType, part: list[dis.Instruction], catching: list[range]) -> Iterator[Loop]:
    offsets = {each.offset for each in part}
    jumps = [each for each in part if each.opcode in _JUMPS and not each.opname.endswith("NO_INTERRUPT")]
    ends = {each.argval: each.offset for each in jumps if each.argval <= each.offset and each.argval in offsets}
    for start, end in ends.items():
        body = [each for each in part if start <= each.offset <= end and each.opname != "EXTENDED_ARG"]
        condition = _condition_at_end(body)
        fetch = body[0].offset if body[0].opname == "FOR_ITER" else None
        # Before Python 3.14, a `while` repeats its condition at the end.
        test = start if fetch is not None else min((each.offset for each in condition), default=start)
        is_around = any(test in each for each in catching)
        protected = (
            frozenset() if is_around else frozenset(at for each in catching for at in each if start <= at <= end)
        )
        # Since Python 3.13, a jump within one line is traced where it begins.
        back = [each.offset for each in jumps if each.argval == start <= each.offset and _line(each) == _line(body[0])]
        yield Loop(code, start, end, frozenset({start, test, *back}), fetch, protected)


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


def carried(loop: Loop, at: int) -> set[str]:
    """The global names that a loop assigns to, and that it reads from this offset on before it has done so again."""
    body = [each for each in dis.get_instructions(loop.code) if loop.start <= each.offset <= loop.end]
    first: dict[str, str] = {}
    for each in sorted(body, key=lambda each: each.offset <= at):
        if each.opname in ("LOAD_NAME", "LOAD_GLOBAL", *_GLOBAL_STORES):
            first.setdefault(each.argval, each.opname)
    stored = {each.argval for each in body if each.opname in _GLOBAL_STORES}
    return {name for name in stored if first[name].startswith("LOAD")}
