"""Strikes a recipe's training with faults, and holds what is left against a run of the same training without any."""

import re
import time
from dataclasses import dataclass

from recipes import COMMON

KINDS = ("stop", "error", "out of memory", "skipped collective", "other collective", "typo")
VERDICTS = ("right", "right after advice", "named", "gloo aborted", "wrong")
# DDP regroups its gradients in its first steps, and that changes the order in which three or more ranks' are added.
_WARM_UP = 3
_LONGEST_STOP = 100
# Seconds. Ranks that wait in a ring, or for a message on gloo, prove no deadlock, so the user presses stop.
_PATIENCE = 8
# When the stray broadcast meets one of another size, gloo ends the process, as it does under torchrun.
_GLOO_ABORTED = "op.preamble.length <= op.nbytes"
_STRAY = ("skipped collective", "other collective")


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int | None = 0  # None: all
    point: str = "begin"
    after: int = 1  # whole steps of its cell
    delay: float = 0  # for a stop

    @property
    def next_update(self):
        """The first step that writes after it, counted from 0."""
        return _WARM_UP + self.after + (self.point in ("stepped", "scheduled"))


@dataclass
class Finding:
    """`verdict` is one of `VERDICTS`, and `kinds` are those of the remarks."""

    verdict: str
    kinds: set[str]
    message: str
    seconds: float | None
    detail: str = ""


def untrue(kinds, fault, updates, is_whole):
    """Those of the remarks that what is left doesn't bear out.

    `updates` has each rank's latest step that began to write, and whether it was left there. The recipe notes them
    itself. `is_whole`: all ranks have the state of one step of the run without faults.
    """
    is_spoilt = not is_whole or any(is_open for _, is_open in updates)
    facts = {
        "steps_differ": len(set(updates)) > 1,
        "half_updated": is_spoilt,
        "state_differs": is_spoilt,
        "variables_unknown": not is_whole,
        "cannot_reset": fault.kind not in ("stop", "typo"),  # which break no iteration off
        "mispaired": fault.kind in _STRAY,
    }
    return sorted(kind for kind in kinds if not facts[kind])


def _dead_ends(remarks, fault, updates):
    """The kinds of the remarks that leave the user only a checkpoint, or a choice."""
    found = {"steps_differ", "half_updated", "variables_unknown", "cannot_reset"}
    if not remarks.get("state_differs", {}).get("command"):
        found.add("state_differs")
    if any(step >= fault.next_update for step, _ in updates):  # or its advice is to train on
        found.add("mispaired")
    return found & remarks.keys()


def _advice(remarks):
    cells = [remark["command"] for remark in remarks.values() if remark.get("command")]
    return cells + ["%%ddp\nscheduler.step()"] * ("scheduler_behind" in remarks)


def draw(chance, recipe, size, kind=None):
    kind = kind or chance.choices(KINDS, (3, 6, 1, 1, 1, 1))[0]
    between_calls = [point for point in recipe.points if point not in ("forward", "backward", "in step")]
    point = chance.choice(recipe.points if kind in ("error", "out of memory") else between_calls)
    return Fault(kind, chance.randrange(size), point, chance.randrange(4), chance.random() / 8)


class Trial:
    def __init__(self, nb, recipe, afterwards=10):
        """`afterwards`: for so many steps the training must stay right."""
        self.nb, self.recipe, self._afterwards = nb, recipe, afterwards
        nb.ok(f"{COMMON}\n{recipe.once}", 300)
        self._expected = [[]]  # by rank, then by step

    def _build(self):
        if self.recipe.pushed:
            self.nb.ok(self.recipe.pushed)
        self.nb.ok(f"%%ddp\n_fault.clear()\n{self.recipe.build}\ntrain({_WARM_UP})")

    def _oracle(self, last):
        """Each rank's state after each step up to this one. It ends the present model."""
        if len(self._expected[0]) <= last - _WARM_UP:
            self._build()
            self._expected = self.nb.each(f"trail({last - _WARM_UP + 4})")
        return [dict(map(tuple, trail)) for trail in self._expected]

    def strike(self, fault):
        self._build()
        result, seconds = self._run(fault)
        verdict, detail = self._grade(fault, result)
        return Finding(verdict, set(result.remarks), result.error, seconds, detail)

    def lose_rank(self, rank, after=2):
        """Saves, kills the rank so many steps later, and restarts with --keep.

        Returns the step that the training goes on from, the restart's result, and what is wrong from there on.
        """
        self._oracle(_WARM_UP + after + self._afterwards)
        self._build()
        self.nb.ok("%hpc_ddp save")
        plan = f"_fault.update(kind='death', rank={rank}, point='begin', step={_WARM_UP + after})"
        self.nb.fails(f"%%ddp\n{plan}\ntrain({after + 3})", kind="died")
        result = self.nb.ok("%hpc_ddp restart --keep", 300)
        later = self.nb.run(f"%%ddp\n_trail = trail({self._afterwards})")
        if later.status != "ok":
            return None, result, later.text
        trails = self.nb.each("_trail")
        return trails[0][0][0] - _WARM_UP, result, self._mismatch(trails)

    def _grade(self, fault, result):
        nb, remarks = self.nb, result.remarks
        if (fault.kind, result.cause) == ("other collective", "died") and _GLOO_ABORTED in result.error:
            return "gloo aborted", ""
        if nb.status()["state"] != "ready":
            return "wrong", "the session is broken"
        if fault.kind == "stop" and "stopped_on_step" not in remarks:
            return "wrong", "the stop named no step"
        updates = [tuple(each) for each in nb.each("_update['step'], _update['is_open']")] if remarks else []
        if kinds := _dead_ends(remarks, fault, updates):
            false = untrue(kinds, fault, updates, is_whole=not self._mismatch(nb.each("trail(0)")))
            return ("wrong", f"{false} is not true of {updates}") if false else ("named", "")
        advice = _advice(remarks)
        for cell in (*advice, f"%%ddp\n_trail = trail({self._afterwards})"):
            if (later := nb.run(cell)).status != "ok" or "drift" in later.notices:
                return "wrong", later.text
        trails = nb.each("_trail")
        if others := {remark["step"] for remark in remarks.values() if "step" in remark} - {trails[0][0][0]}:
            return "wrong", f"it goes on from step {trails[0][0][0]}, but the remarks name {others}"
        if detail := self._mismatch(trails):
            return "wrong", detail
        return "right after advice" if advice else "right", ""

    def _mismatch(self, trails):
        first = trails[0][0][0]
        for rank, (trail, oracle) in enumerate(zip(trails, self._oracle(first + len(trails[0]) - 1), strict=True)):
            for step, (position, sums) in enumerate(trail, start=first):
                if position != step:
                    return f"rank {rank} is at step {position}, not {step}"
                if odd := [name for name in sums if sums[name] != oracle[step][name]]:
                    return f"on rank {rank}, after step {step} ({step - first} later), these are wrong: {odd}"
        return ""

    def _run(self, fault):
        """Returns the cell's result, and the seconds from the fault to the cell's end."""
        nb, step = self.nb, _WARM_UP + fault.after
        if fault.kind == "typo":
            if self.recipe.can_pause:
                nb.ok(f"%%ddp\ntrain({fault.after}); paused = points(1)\nwhile next(paused) != {fault.point!r}: pass")
            nb.fails("%%ddp\nprnt(1)", kind="exception")
            result = nb.result
            nb.ok("%%ddp\nlist(paused);") if self.recipe.can_pause else None
            return result, None
        plan = f"%%ddp\n_fault.update(kind={fault.kind!r}, rank={fault.rank}, point={fault.point!r}, step={step})"
        if fault.kind == "stop":
            nb.send(f"{plan}\ntrain({_LONGEST_STOP})")
            nb.wait(lambda result: "begun" in result.text)
            time.sleep(fault.delay)
            struck = time.time()
            nb.interrupt()
            return nb.wait(), time.time() - struck
        nb.send(f"{plan}\ntrain({fault.after + 3})")
        patience = _PATIENCE if fault.kind in _STRAY else float("inf")
        result = nb.wait(lambda result: time.time() - _struck(result, time.time()) > patience, may_end=True)
        if not result.status:
            nb.interrupt()
            nb.wait()
        return result, time.time() - _struck(result, 0) if result.error and _struck(result, 0) else None


def _struck(result, otherwise):
    return next((float(line.split()[-1]) for line in result.lines if re.search(r"struck [\d.]+$", line)), otherwise)
