"""The invariants hold in random scenarios."""

from collections import Counter

import pytest

from tests.simulation.faults import Fault
from tests.simulation.random_scenario import RandomScenario, run_scenario
from tests.simulation.site_scenario import SiteScenario


@pytest.mark.parametrize(
    ("scenario_class", "seeds"),
    [
        (RandomScenario, range(100)),
        (RandomScenario, range(100, 200)),
        (RandomScenario, range(200, 300)),
        (SiteScenario, range(50)),
    ],
)
def test_invariants_hold_under_every_fault(scenario_class, seeds):
    fault_counts = Counter()
    for seed in seeds:
        try:
            fault_counts += run_scenario(seed, scenario_class)
        except Exception as error:
            error.add_note(f"Reproduce it with: python -m tests.simulation 1 {seed}")
            raise
    assert fault_counts.keys() == set(Fault)
