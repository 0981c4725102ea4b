"""A short seeded soak of every recipe. `benchmarks/soak.py` is the long one."""

import random

import oracle
import pytest
from harness import needs_fsdp2
from oracle import Fault
from recipes import RECIPES
from training import PATIENT_STOP, repeats_gloo, repeats_nccl

RANKS = 2
# Two ranks do for the others. These come last, so that the session changes its size once.
ON_FOUR = ["chained schedulers", "FSDP2 x tensor parallel", "pipeline"]
# Faults that the user must act on, each with the remark that says so.
BEYOND_REPAIR = {
    "fused AdamW": (Fault("error", None, "in step"), "half_updated", "named"),
    "pushed": (Fault("error", None, "stepped"), "scheduler_behind", "right after advice"),
    "ZeroRedundancyOptimizer": (Fault("error", 1, "in step"), "steps_differ", "named"),
    "FSDP2": (Fault("error", 0, "reduced"), "steps_differ", "named"),
}


def case(name):
    marks = [pytest.mark.packages(*RECIPES[name].packages)]
    marks += {"fused AdamW": [], "Hugging Face Trainer": [repeats_nccl]}.get(name, [repeats_gloo])
    return pytest.param(name, marks=marks + ([needs_fsdp2] if "FSDP2" in name or name == "pipeline" else []))


@pytest.mark.timeout(400)  # a framework's first import can take minutes
@pytest.mark.both(needs=2)
@pytest.mark.parametrize("name", [case(name) for name in sorted(RECIPES, key=ON_FOUR.__contains__)])
def test_training_goes_on_as_in_a_run_without_faults(nb, backend, name):
    recipe, chance, size = RECIPES[name], random.Random(name), backend.size if name in ON_FOUR else 2
    if nb.status()["world_size"] != size:
        nb.ok(f"%hpc_ddp stop\n{backend.start(size)}")
    nb.ok(f"%%ddp\n{PATIENT_STOP}")
    trial = oracle.Trial(nb, recipe, afterwards=5)
    assert (finding := trial.strike(oracle.draw(chance, recipe, size, "stop"))).verdict == "right", finding
    # A DDP model is copied from a rank that has stepped. Anything else goes on only if no rank has.
    point = "reduced" if recipe.is_replicated else "forward"
    finding = trial.strike(Fault("error", chance.randrange(size), point, after=chance.randrange(3)))
    assert finding.verdict == ("right after advice" if name == "step counter" else "right"), finding
    assert ("state_copied" in finding.kinds) == recipe.is_replicated
    if name in BEYOND_REPAIR:
        fault, kind, verdict = BEYOND_REPAIR[name]
        assert (finding := trial.strike(fault)).verdict == verdict and kind in finding.kinds, finding
    nb.ok("%%ddp\ndist.destroy_process_group()")  # or each later recovery makes its subgroups again


def test_a_remark_that_the_state_does_not_bear_out_earns_nothing():
    kinds = ["half_updated", "mispaired", "state_differs", "steps_differ", "variables_unknown"]
    level, apart, inside = [(4, False), (4, False)], [(4, False), (5, False)], [(4, True), (4, True)]
    assert oracle.untrue(kinds, Fault("error"), level, is_whole=True) == kinds
    assert oracle.untrue(kinds, Fault("other collective"), level, is_whole=False) == ["steps_differ"]
    assert oracle.untrue(kinds, Fault("other collective"), apart, is_whole=False) == []
    assert oracle.untrue(["half_updated", "cannot_reset"], Fault("stop"), inside, is_whole=True) == ["cannot_reset"]
