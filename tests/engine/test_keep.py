"""Each of the oracle's recipes loses a rank, and must go on after `restart --keep` as a run without any loss does."""

import pytest
from oracle import Trial
from recipes import RECIPES

pytestmark = pytest.mark.both(needs=2)


@pytest.mark.parametrize("name", RECIPES)
def test_training_goes_on_after_a_death(place, backend, name):
    recipe = RECIPES[name]
    nb = place.kernel()
    nb.ok(backend.start(4 if "tensor" in name or "Batch" in name else 2))
    steps, result, wrong = Trial(nb, recipe, afterwards=3).lose_rank(list(RECIPES).index(name) % 2)
    print(result.text)
    assert not wrong, f"{wrong}\n{result.text}"
    assert steps == (2 if recipe.is_replicated else 0)
    assert recipe.is_replicated or result.remarks["from_earlier_save"]["step"] == 3
