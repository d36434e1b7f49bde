"""python -m tests.simulation [COUNT [FIRST]]: run many seeds on all cores, and list failures."""

import logging
import sys
from collections import Counter
from multiprocessing import get_context

from tests.simulation.random_scenario import run_scenario
from tests.simulation.site_scenario import SiteScenario

PROGRESS_INTERVAL_SEEDS = 500


def run_both_scenarios(seed):
    """Run the plain scenario and the site's, and return their fault counts."""
    return run_scenario(seed) + run_scenario(seed, SiteScenario)


def run_seed(seed):
    """Return the seed's fault counts, or None if it failed."""
    try:
        return run_both_scenarios(seed)
    except Exception as error:
        print(f"seed {seed}: {error!r:.200}", flush=True)
        return None


def main(seed_count=20_000, first_seed=0):
    """Run consecutive seeds and return the exit status. A single seed shows its traceback."""
    logging.disable(logging.WARNING)  # workers log every rejected event
    if seed_count == 1:
        print_fault_counts(run_both_scenarios(first_seed))
        return 0
    fault_counts = Counter()
    failure_count = 0
    with get_context("fork").Pool() as pool:
        results = pool.imap(run_seed, range(first_seed, first_seed + seed_count), chunksize=10)
        for finished_count, result in enumerate(results, 1):
            if result is None:
                failure_count += 1
            else:
                fault_counts.update(result)
            if finished_count % PROGRESS_INTERVAL_SEEDS == 0 or finished_count == seed_count:
                print(f"{finished_count} seeds, {failure_count} failed", flush=True)
    print_fault_counts(fault_counts)
    return 1 if failure_count else 0


def print_fault_counts(fault_counts):
    """Print how often each fault was injected, the most frequent first."""
    print(", ".join(f"{fault}: {count}" for fault, count in fault_counts.most_common()))


sys.exit(main(*map(int, sys.argv[1:])))
