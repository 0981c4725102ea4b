"""Strikes a recipe's training with faults, and holds what is left against a run of the same training without any."""

import re
import time
from dataclasses import dataclass

from recipes import COMMON

KINDS = ("stop", "error", "out of memory", "skipped collective", "other collective", "typo")
AFTERWARDS = 10
# DDP regroups its gradients in its first steps, and that changes the order in which three or more ranks' are added.
_WARM_UP = 3
_LONGEST_STOP = 100
_BEYOND_SYNC = re.compile(
    r"not on the same step|was broken off|has not yet followed|can't be reset|did not match|\. Load a|--from RANK"
)
_PATIENCE = (
    8  # seconds. Ranks that wait in a ring, or for a message on gloo, prove no deadlock, so the user presses stop
)
# When the stray broadcast meets one of another size, gloo ends the process, as it does under torchrun.
_GLOO_ABORTED = re.compile(r"died \(SIGABRT\).*op\.preamble\.length <= op\.nbytes", re.DOTALL)
_ADVICE = re.compile(r"`(%hpc_ddp sync [^`]+)`")


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int = 0
    point: str = "begin"
    after: int = 1  # whole steps of its cell
    delay: float = 0  # for a stop


@dataclass
class Finding:
    """`verdict` is "right", "right after sync", "named", "gloo aborted" or "wrong"."""

    verdict: str
    message: str
    seconds: float | None
    detail: str = ""


def draw(chance, recipe, size, kind=None):
    kind = kind or chance.choices(KINDS, (3, 6, 1, 1, 1, 1))[0]
    between_calls = [point for point in recipe.points if point not in ("forward", "backward", "in step")]
    point = chance.choice(recipe.points if kind in ("error", "out of memory") else between_calls)
    return Fault(kind, chance.randrange(size), point, chance.randrange(4), chance.random() / 8)


class Trial:
    def __init__(self, nb, recipe):
        self.nb, self.recipe = nb, recipe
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
        message, seconds = self._run(fault)
        if fault.kind == "other collective" and _GLOO_ABORTED.search(message):
            return Finding("gloo aborted", message, seconds)
        if self.nb.status()["state"] != "ready":
            return Finding("wrong", message, seconds, "the session is broken")
        if _BEYOND_SYNC.search(message):
            return Finding("named", message, seconds)
        for command in (advice := _ADVICE.findall(message)):
            self.nb.ok(command)
        if (result := self.nb.run(f"%%ddp\n_trail = trail({AFTERWARDS})")).status != "ok" or "drifted" in result.text:
            return Finding("wrong", message, seconds, result.text)
        if detail := self._mismatch(self.nb.each("_trail"), message, fault):
            return Finding("wrong", message, seconds, detail)
        return Finding("right after sync" if advice else "right", message, seconds)

    def _mismatch(self, trails, message, fault):
        first = trails[0][0][0]
        said = re.search(r"stopped after step (\d+) on every rank", message)
        if fault.kind == "stop" and (int(said[1]) if said else None) != first:
            return f"the stop did not say step {first}"
        for rank, (trail, oracle) in enumerate(zip(trails, self._oracle(first + AFTERWARDS), strict=True)):
            for step, (position, sums) in enumerate(trail, start=first):
                if position != step:
                    return f"rank {rank} is at step {position}, not {step}"
                if odd := [name for name in sums if sums[name] != oracle[step][name]]:
                    return f"on rank {rank}, after step {step} ({step - first} later), these are wrong: {odd}"
        return ""

    def _run(self, fault):
        """Returns the message, and the seconds from the fault to the cell's end."""
        nb, step = self.nb, _WARM_UP + fault.after
        if fault.kind == "typo":
            if self.recipe.can_pause:
                nb.ok(f"%%ddp\ntrain({fault.after}); paused = points(1)\nwhile next(paused) != {fault.point!r}: pass")
            message = nb.fails("%%ddp\nprnt(1)")
            nb.ok("%%ddp\nlist(paused);") if self.recipe.can_pause else None
            return message, None
        plan = f"%%ddp\n_fault.update(kind={fault.kind!r}, rank={fault.rank}, point={fault.point!r}, step={step})"
        if fault.kind == "stop":
            nb.send(f"{plan}\ntrain({_LONGEST_STOP})")
            nb.wait(lambda result: "begun" in result.text)
            time.sleep(fault.delay)
            struck = time.time()
            nb.interrupt()
            return nb.wait().error, time.time() - struck
        nb.send(f"{plan}\ntrain({fault.after + 3})")
        result = nb.wait(lambda result: time.time() - _struck(result, time.time()) > _PATIENCE, may_end=True)
        if not result.status:
            nb.interrupt()
            nb.wait()
        return result.error, time.time() - _struck(result, 0) if result.error and _struck(result, 0) else None


def _struck(result, otherwise):
    return next((float(line.split()[-1]) for line in result.lines if re.search(r"struck [\d.]+$", line)), otherwise)
