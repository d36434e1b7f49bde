"""Compare frequent itemset mining with mlxtend's FP-growth and, if installed, PyFIM (C).

python -m benchmarks.frequent_sets FILE:MIN_COUNT... [--runs 3]

streamer and PyFIM are timed from lists of ids to lists of ids. mlxtend receives a prebuilt one-hot
table. "search" is streamer from encoded baskets to the itemset tree, which is all training needs.
"""

import argparse
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import pandas
from mlxtend.frequent_patterns import fpgrowth
from mlxtend.preprocessing import TransactionEncoder

from benchmarks.measurement import TimedResult
from streamer.files import read_baskets
from streamer.models.algorithms.frequent_itemsets import find_frequent_itemsets
from streamer.operations.mine_rules import encode_baskets, mine_rules

TIME_BUDGET_SECONDS = 20


def measure_fastest_run(function: Callable[[], Any], run_count: int) -> TimedResult:
    """Call `function` up to `run_count` times, until `TIME_BUDGET_SECONDS` have elapsed."""
    durations: list[float] = []
    while len(durations) < run_count and sum(durations) < TIME_BUDGET_SECONDS:
        result = None  # frees the previous result outside the timed section
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return TimedResult(min(durations), result)


def compare_miners(path: str, min_count: int, run_count: int) -> None:
    """Time each library on one file of baskets, and exit if their itemsets differ."""
    baskets = read_baskets(path)
    basket_count = len(baskets)
    rows = encode_baskets(baskets).rows
    # One extra run, since the first may compile kernels.
    search_seconds = measure_fastest_run(
        lambda: find_frequent_itemsets(rows, min_count), run_count + 1
    ).seconds
    streamer_seconds, mined = measure_fastest_run(
        lambda: mine_rules(
            None, baskets, itemsets=True, n=None, encoding=None, thresholds={"min_count": min_count}
        ),
        run_count,
    )
    expected = {frozenset(row.items): row.count for row in mined.itemsets}
    print(f"{path}: {len(expected):,} sets in at least {min_count:,} of {basket_count:,} baskets")
    print(f"  streamer {streamer_seconds:8.3f} s  (search {search_seconds:.3f} s)", flush=True)

    def print_comparison(library: str, seconds: float, is_equal: bool) -> None:
        if not is_equal:
            sys.exit(f"the itemsets of {library} differ from those of streamer")
        print(
            f"  {library:9}{seconds:8.3f} s {seconds / streamer_seconds:6.1f}x "
            f"({seconds / search_seconds:.1f}x)"
        )

    encoder = TransactionEncoder()
    table = pandas.DataFrame(encoder.fit_transform(baskets), columns=encoder.columns_)
    min_support = (min_count - 0.5) / basket_count
    seconds, frame = measure_fastest_run(
        lambda: fpgrowth(table, min_support, use_colnames=True), run_count
    )
    counts = (frame["support"] * basket_count).round()
    actual = dict(zip(frame["itemsets"], counts, strict=True))
    print_comparison("mlxtend", seconds, is_equal=actual == expected)

    if find_spec("fim"):
        import fim  # an optional dependency

        seconds, itemsets = measure_fastest_run(
            lambda: fim.fpgrowth(baskets, supp=-min_count, report="a"), run_count
        )
        actual = {frozenset(items): count for items, count in itemsets}
        # PyFIM omits the itemsets that occur in every basket.
        comparable = {
            items: count
            for items, count in expected.items()
            if count < basket_count or items in actual
        }
        print_comparison("PyFIM", seconds, is_equal=actual == comparable)


def main() -> None:
    """Run the comparison for each case on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="FILE:MIN_COUNT")
    parser.add_argument("--runs", type=int, default=3, help="the fastest run is reported")
    args = parser.parse_args()
    for case in args.cases:
        path, _, min_count = case.rpartition(":")
        compare_miners(path, int(min_count), args.runs)


if __name__ == "__main__":
    main()
