"""Builders of kernel arguments, and a plain Python oracle for scores.

The arrays have the dtypes that production uses, so the tests compile no additional signature.
"""

from collections import Counter

import numpy as np

from sharding.domain.constants import MIN_RATING_VALUE
from sharding.domain.partitioning import get_id_sort_key
from sharding.kernels import rating_table
from sharding.kernels.history_codec import EncodedEvents
from sharding.kernels.id_table import IdVocabulary


def build_codes(codes):
    return np.array(list(codes), np.int32)


def build_pairs(pairs):
    """Return links or ratings as an array of shape (pair_count, 2)."""
    return np.array(list(pairs), np.int32).reshape(-1, 2)


def build_events(events):
    """Return (user, item, value, time) tuples as `EncodedEvents`."""
    users, items, values, times = np.array(events, np.int64).reshape(-1, 4).T
    return EncodedEvents(build_codes(users), build_codes(items), build_codes(values), times.copy())


def build_item_vocabulary(random, item_count):
    """Return a vocabulary in which the id order differs from the code order."""
    vocabulary = IdVocabulary()
    vocabulary.intern_ids([str(number) for number in random.sample(range(item_count), item_count)])
    return vocabulary


def build_rating_table(user_count, item_count, events=()):
    """Return a table to which (user, item, value, time) tuples have been applied."""
    table = rating_table.create_rating_table(1)
    rating_table.resize_rating_table(table, user_count, item_count)
    rating_table.apply_events(table, *build_events(events), rating_table.ORDER_BY_TIME_ONLY)
    return table


def build_neighbour_arguments(links_by_user):
    """Return the arguments of `set_neighbours` that follow the graph."""
    sizes = build_codes([len(links) for links in links_by_user.values()])
    links = build_pairs(link for links in links_by_user.values() for link in links)
    return build_codes(links_by_user), sizes, *links.T.copy()


def generate_links(random, user, user_count):
    """Return up to five random (neighbour, coefficient) pairs for `user`."""
    other_users = [other for other in range(user_count) if other != user]
    neighbours = random.sample(other_users, random.randint(0, 5))
    return [(neighbour, random.randint(1, 3)) for neighbour in neighbours]


def compute_expected_scores(ratings, links, min_rating=MIN_RATING_VALUE):
    """Return scores by item, from `ratings[user][item]` and (neighbour, coefficient) pairs."""
    scores = Counter()
    for neighbour, coefficient in links:
        for item, value in ratings[neighbour].items():
            if value >= min_rating:
                scores[item] += coefficient * value
    return scores


def rank_expected_items(scores, vocabulary, excluded_items=()):
    """Return the (item, score) pairs with a positive score, best first."""
    pairs = [
        (item, score) for item, score in scores.items() if score > 0 and item not in excluded_items
    ]
    return sorted(pairs, key=lambda pair: (-pair[1], get_id_sort_key(vocabulary.ids[pair[0]])))
