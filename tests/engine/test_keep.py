"""Each of the oracle's recipes loses a rank, and must go on after `restart --keep` as a run without any loss does."""

import pytest
from harness import needs_fsdp2
from oracle import Trial
from recipes import RECIPES
from training import repeats_gloo, repeats_nccl

ON_FOUR = ("FSDP2 x tensor parallel", "BatchNorm")
LEAN = {"scaler": [repeats_gloo], "FSDP2": [repeats_gloo]}


def case(name):
    marks = [pytest.mark.packages(*RECIPES[name].packages), pytest.mark.both(needs=4 if name in ON_FOUR else 2)]
    marks += LEAN.get(name, [repeats_gloo, repeats_nccl])
    return pytest.param(name, marks=marks + ([needs_fsdp2] if "FSDP2" in name or name == "pipeline" else []))


@pytest.mark.timeout(400)  # a framework's first import can take minutes
@pytest.mark.parametrize("name", [case(name) for name in RECIPES])
def test_training_goes_on_after_a_death(place, backend, name):
    recipe, nb = RECIPES[name], place.kernel()
    nb.ok(backend.start(4 if name in ON_FOUR else 2))
    steps, result, wrong = Trial(nb, recipe, afterwards=3).lose_rank(list(RECIPES).index(name) % 2)
    assert not wrong, f"{wrong}\n{result.text}"
    assert steps == (2 if recipe.is_replicated else 0)
    assert recipe.is_replicated or result.remarks["from_earlier_save"]["step"] == 3
