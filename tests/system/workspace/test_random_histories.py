"""Random actions of an agent and a person on real git lose no work, leak no secret and undo no removal.

`python -m tests.system.workspace.histories 0 5000` runs more seeds, and `... 17 --keep DIRECTORY` reproduces one.
"""

import pytest

from tests.system.workspace.histories.driver import run_seed

SEEDS_PER_TEST = 25


@pytest.mark.timeout(400)
@pytest.mark.parametrize("first_seed", [0, pytest.param(SEEDS_PER_TEST, marks=pytest.mark.soak)])
def test_random_histories_keep_the_invariants(first_seed):
    outcomes = [run_seed(seed) for seed in range(first_seed, first_seed + SEEDS_PER_TEST)]
    if reports := [outcome.report for outcome in outcomes if outcome.violated_invariant]:
        pytest.fail("\n".join(reports), pytrace=False)
    # A gate that refused everything would keep every invariant.
    assert sum(outcome.has_published for outcome in outcomes) >= 0.4 * SEEDS_PER_TEST
