"""A short seeded soak of every recipe. `benchmarks/soak.py` is the long one."""

import random

import oracle
import pytest
from harness import needs_fsdp2
from recipes import RECIPES


def case(name):
    marks = [pytest.mark.packages(*RECIPES[name].packages)]
    return pytest.param(name, marks=marks + ([needs_fsdp2] if "FSDP2" in name or name == "pipeline" else []))


@pytest.mark.timeout(400)  # a framework's first import can take minutes
@pytest.mark.both(needs=2)
@pytest.mark.parametrize("name", [case(name) for name in RECIPES])
def test_training_goes_on_as_in_a_run_without_faults(nb, backend, name):
    recipe, chance = RECIPES[name], random.Random(name)
    trial = oracle.Trial(nb, recipe)
    # A DDP model is copied from a rank that has stepped. Anything else goes on only if no rank has.
    point = "reduced" if recipe.is_replicated else "forward"
    error = oracle.Fault("error", chance.randrange(backend.size), point, after=chance.randrange(3))
    for fault in (oracle.draw(chance, recipe, backend.size, "stop"), error):
        finding = trial.strike(fault)
        expected = "right after sync" if (name, fault) == ("step counter", error) else "right"
        assert finding.verdict == expected, (fault, finding)
    assert ("copied from" in finding.message) == recipe.is_replicated
    nb.ok("%%ddp\ndist.destroy_process_group()")  # or each later recovery makes its subgroups again
