"""Frequent itemsets, association rules and the rules model, against brute force."""

import random
from collections import Counter, defaultdict
from itertools import combinations

import pytest

from streamer import BadInput, BadUsage, Recommender
from tests.support.model_helpers import generate_rows, get_scored_items, load_recommender
from tests.support.reference import get_id_sort_key


@pytest.fixture(scope="module")
def mine_rules():
    return Recommender.load(store=":memory:").rules


def get_itemset_counts(result):
    return {tuple(itemset.items): itemset.count for itemset in result.itemsets}


def count_itemsets_by_brute_force(baskets, *, min_count, max_length=None):
    counts = Counter(
        itemset
        for basket in baskets
        for length in range(1, (max_length or len(basket)) + 1)
        for itemset in combinations(sorted(set(basket), key=get_id_sort_key), length)
    )
    return {itemset: count for itemset, count in counts.items() if count >= min_count}


def derive_rules_by_brute_force(itemset_counts, min_confidence):
    """Return each rule's count by (antecedent, consequent)."""
    rule_counts = {}
    for itemset, count in itemset_counts.items():
        for consequent in itemset:
            antecedent = tuple(item for item in itemset if item != consequent)
            if antecedent and count / itemset_counts[antecedent] >= min_confidence:
                rule_counts[antecedent, consequent] = count
    return rule_counts


def test_itemsets_match_textbook_example(mine_rules):
    baskets = [[1, 3, 4], [2, 3, 5], [1, 2, 3, 5], [2, 5]]
    counts = get_itemset_counts(mine_rules(baskets, min_support=0.5, itemsets=True))
    assert [("".join(items), count) for items, count in counts.items()] == [
        *[("2", 3), ("3", 3), ("5", 3), ("25", 3)],
        *[("1", 2), ("13", 2), ("23", 2), ("35", 2), ("235", 2)],
    ]


@pytest.mark.parametrize("seed", range(20))
def test_itemsets_and_rules_match_brute_force(mine_rules, seed):
    rng = random.Random(seed)
    items = [str(item) for item in range(rng.choice([4, 12, 40]))]
    baskets = [rng.choices(items, k=rng.randint(1, 9)) for _ in range(rng.choice([5, 64, 300]))]
    limits = {"min_count": rng.choice([1, 2, 5]), "max_length": rng.choice([None, None, 1, 2, 3])}
    options = limits | {"min_confidence": rng.choice([0, 0.5, 1])}
    expected_counts = count_itemsets_by_brute_force(baskets, **limits)
    assert get_itemset_counts(mine_rules(baskets, itemsets=True, **options)) == expected_counts

    result = mine_rules(baskets, **options)
    rule_counts = {(tuple(rule.antecedent), rule.consequent): rule.count for rule in result.rules}
    assert rule_counts == derive_rules_by_brute_force(expected_counts, options["min_confidence"])
    assert result.found == len(rule_counts)
    assert mine_rules(baskets, n=7, **options).rules == result.rules[:7]
    assert result.rules == sorted(result.rules, key=lambda rule: (-rule.confidence, -rule.count))
    for rule in result.rules[:200]:
        consequent_count = expected_counts[(rule.consequent,)]
        assert rule.support == rule.count / len(baskets)
        assert rule.confidence == rule.count / expected_counts[tuple(rule.antecedent)]
        assert rule.lift == pytest.approx(rule.confidence * len(baskets) / consequent_count)


def test_thresholds_are_inclusive(mine_rules):
    baskets = [["a", "b"]] * 7 + [["a"]] * 18
    _, weaker_rule = mine_rules(baskets, min_support=0.28, min_confidence=0.28).rules
    assert (weaker_rule.antecedent, weaker_rule.consequent, weaker_rule.count) == (("a",), "b", 7)
    assert mine_rules(baskets, min_support=0.281).rules == []


@pytest.mark.parametrize("max_length", [None, 4])
def test_mining_stops_at_itemset_limit(mine_rules, max_length):
    message = r"more than 2,000,000 itemsets \(the limit\).*Increase --min-support"
    with pytest.raises(BadUsage, match=message):
        mine_rules([range(500)] * 2, min_count=1, max_length=max_length)


def test_mining_without_frequent_items_returns_empty_result(mine_rules):
    assert mine_rules([]).rules == []
    assert mine_rules([["a"]], min_count=2, itemsets=True).itemsets == []


@pytest.mark.parametrize("baskets", [["ab"], [[1.5]], [[1, True]], [[["a"]]], 5])
def test_baskets_must_be_lists_of_ids(mine_rules, baskets):
    with pytest.raises(BadInput):
        mine_rules(baskets)


def test_rules_model_sums_confidences_of_matching_rules():
    rows = generate_rows(4, user_count=60, item_count=12, max_per_user=9)
    baskets = defaultdict(set)
    for row in rows:
        if row.rating >= 3:
            baskets[row.user].add(row.item)
    itemset_counts = count_itemsets_by_brute_force(baskets.values(), min_count=3)
    recommender = load_recommender(rows)
    result = recommender.rules(itemsets=True, min_rating=3, min_count=3)
    assert get_itemset_counts(result) == itemset_counts

    recommender.train("rules", min_rating=3, min_count=3, min_confidence=0.3)
    rule_counts = derive_rules_by_brute_force(itemset_counts, 0.3)
    for user in list(baskets)[:10]:
        rated_items = {row.item for row in rows if row.user == user}
        expected_scores = Counter()
        for (antecedent, consequent), count in rule_counts.items():
            if set(antecedent) <= baskets[user] and consequent not in rated_items:
                expected_scores[consequent] += count / itemset_counts[antecedent]
        answer = recommender.top5(user, at=2500, model="rules", n=99)
        assert dict(get_scored_items(answer)) == pytest.approx(expected_scores)


@pytest.mark.parametrize(
    ("file_name", "min_count", "expected_count"),
    [("groceries.csv", 10, 13_492), ("retail.dat", 177, 2_691), ("mushroom.dat", 1_625, 53_583)],
)
def test_itemset_counts_match_public_data_sets(
    mine_rules, shared_directory, file_name, min_count, expected_count
):
    path = shared_directory / "data/baskets" / file_name
    assert mine_rules(path, min_count=min_count, itemsets=True, n=1).found == expected_count
