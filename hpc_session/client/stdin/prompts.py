"""Shares one keyboard among the ranks that ask for it. Pure.

The lowest rank that waits gets the prompt, and keeps it until it has gone on, or `rank N` switches. What must happen
on all ranks alike goes to all that wait: an answer to `input`, `continue`, and a step for those on the same line.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

from hpc_session.protocol import rank_link, traces
from hpc_session.util.wording import name_ranks, ranks_do, span

GATHER = 0.3  # seconds for the other ranks to arrive too
_STEP = re.compile(r"n|next|s|step|r|return|unt(il)?( +\d+)?")
_CONTINUE = ("c", "cont", "continue")
_QUIT = ("q", "quit", "exit", "quit()", "exit()")
Question = tuple[traces.Pause, str, int]  # and how often the rank has asked it


@dataclass
class Reaction:
    prompts: dict[int, int] = field(default_factory=dict)  # those that the line answers
    line: str = ""
    says: str = ""
    stops_the_cell: bool = False


def _is_debugger(prompt: rank_link.Prompt) -> bool:
    return prompt.pause.kind in ("breakpoint", "post-mortem")


class Prompts:
    def __init__(self, ranks: set[int], first: int | None = None) -> None:
        self.waiting: dict[int, rank_link.Prompt] = {}
        self.holder = first  # of the keyboard, also while it carries out a command
        self._running, self._is_labelled = set(ranks), len(ranks) > 1
        self._unread: dict[int, str] = {}
        self._asked: Counter[tuple[int, traces.Pause, str]] = Counter()
        self._questions: dict[int, Question] = {}
        self._answers: dict[Question, str] = {}
        self._since, self._last_step, self._has_explained = 0.0, "", False

    def arrive(self, rank: int, prompt: rank_link.Prompt, now: float) -> Reaction | None:
        """A rank that comes late to an `input` gets the others' answer."""
        self._since = self._since if self.waiting else now
        self.waiting[rank], self._unread[rank] = prompt, prompt.said
        if _is_debugger(prompt):
            return None
        self._asked[rank, prompt.pause, prompt.text] += 1
        question = self._questions[rank] = prompt.pause, prompt.text, self._asked[rank, prompt.pause, prompt.text]
        if question not in self._answers:
            return None
        return self._answer([rank], self._answers[question], f"[{rank}] {prompt.text}(the same answer)")

    def leave(self, rank: int) -> None:
        self._running.discard(rank)
        self.waiting.pop(rank, None)

    @property
    def is_held_up(self) -> bool:
        """Whether ranks wait while the one with the keyboard is at work."""
        return bool(self.waiting) and self.holder in self._running and self.holder not in self.waiting

    def turn(self, now: float) -> int | None:
        """The rank to read a line for, if it is time for that."""
        if self.holder not in self.waiting:
            is_gathering = now - self._since < GATHER and not self._running <= self.waiting.keys()
            if not self.waiting or self.is_held_up or is_gathering:
                return None
            self.holder = min(self.waiting)
        return self.holder

    def present(self, rank: int) -> tuple[str, str]:
        """What to print, and the text of the input box."""
        prompt = self.waiting[rank]
        if not _is_debugger(prompt):
            return "", (f"[{span(self._asking_with(rank))}] " if self._is_labelled else "") + prompt.text
        text = "" if self._has_explained else self._explanation(prompt)
        self._has_explained = True
        return text + self._unread.pop(rank, ""), f"[rank {rank}] {prompt.text}"

    def _explanation(self, prompt: rank_link.Prompt) -> str:
        ranks = self._in_debugger()
        switch = " `rank N` switches to another." if len(ranks) > 1 else ""
        if prompt.pause.kind == "post-mortem":
            return f"These are the frames of rank {self.holder}.{switch} `q` leaves, and `h` lists the commands.\n"
        return (
            f"{ranks_do(ranks, 'is', 'are').capitalize()} at a breakpoint.{switch} `c` continues, `q` stops the "
            "cell, and `h` lists the commands.\n"
        )

    def type(self, rank: int, line: str) -> Reaction:
        if rank not in self.waiting:  # it was interrupted meanwhile
            return Reaction()
        if _is_debugger(self.waiting[rank]):
            return self._command(rank, line.strip() or self._last_step)
        self._answers[self._questions[rank]], self.holder = line, None
        return self._answer(self._asking_with(rank), line)

    def _command(self, rank: int, line: str) -> Reaction:
        pause = self.waiting[rank].pause
        self._last_step = line if _STEP.fullmatch(line) else ""
        if switch := re.fullmatch(r"rank +(\d{1,9})", line):
            return self._switch(int(switch[1]))
        if line in _QUIT and pause.kind == "breakpoint":
            return Reaction(stops_the_cell=True)
        if line in (*_CONTINUE, *_QUIT) or (self._last_step and pause.kind == "post-mortem"):
            self.holder = None
            return self._answer(self._in_debugger(), "c")
        alongside = [other for other in self._in_debugger() if self.waiting[other].pause == pause]
        return self._answer(alongside if self._last_step else [rank], line)

    def _switch(self, rank: int) -> Reaction:
        if rank not in (stopped := self._in_debugger()):
            return Reaction(says=f"Rank {rank} is not in the debugger. Choose among {name_ranks(stopped)}.")
        self.holder, place = rank, self.waiting[rank].pause.place
        return Reaction(says=f"Now on rank {rank}{f', at {place}' if place else ''}.")

    def _in_debugger(self) -> list[int]:
        return sorted(rank for rank, prompt in self.waiting.items() if _is_debugger(prompt))

    def _asking_with(self, rank: int) -> list[int]:
        asking = self.waiting.keys() - self._in_debugger()
        return sorted(other for other in asking if self._questions[other] == self._questions[rank])

    def _answer(self, ranks: list[int], line: str, says: str = "") -> Reaction:
        return Reaction({rank: self.waiting.pop(rank).number for rank in ranks}, line, says)
