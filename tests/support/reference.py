"""The product's rules, implemented naively as the oracle for tests."""

import csv
import io
from bisect import bisect_right
from collections import defaultdict
from contextlib import redirect_stdout
from decimal import Decimal
from math import inf, sqrt
from typing import NamedTuple


class RatingEvent(NamedTuple):
    """One entry of a user's history. `rating` is None for a removal."""

    time: float
    item: str
    rating: Decimal | None


def get_id_sort_key(name):
    """Return the key that breaks ties between ids: length, then text."""
    return len(name), name


class Reference:
    """Applies records in the ratings topic's format. Each event needs a time, in seconds.

    A `merge` has no effect: a test gives the source's events the target's id itself.
    """

    def __init__(self, records=(), min_rating=None, aggregate="latest"):
        self.aggregate = aggregate
        self.events = defaultdict(list)  # user -> RatingEvents in arrival order
        self.erasure_times = {}
        self.items = defaultdict(dict)
        self.min_rating = -inf if min_rating is None else min_rating
        self.apply_records(records)

    def apply_records(self, records):
        """Apply `records` in order."""
        for record in records:
            op = record.get("op", "rate")
            user = record.get("user")
            erased_at = self.erasure_times.get(user, -inf)
            if op == "item":
                self.items[record["item"]] |= record
            elif op == "forget":
                if record["time"] > erased_at:
                    self.erasure_times[user] = record["time"]
                    self.events.pop(user, None)
            elif op != "merge" and record["time"] >= erased_at:
                rating = Decimal(str(record["rating"])) if op == "rate" else None
                self.events[user].append(RatingEvent(record["time"], record["item"], rating))

    def get_ratings(self, user, at=inf):
        """Return the user's rating of each item, from the events before `at`."""
        return {event.item: event.rating for event in self._get_rating_events(user, at)}

    def _get_rating_events(self, user, at):
        events = sorted(self.events.get(user, ()), key=lambda event: event.time)
        latest = {event.item: event for event in events if event.time < at}
        if self.aggregate != "latest":
            latest = {item: self._combine_events(events, event) for item, event in latest.items()}
        return [event for event in latest.values() if event.rating is not None]

    def _combine_events(self, events, last_event):
        """Return `last_event` with the total of its item's distinct events since an `unrate`."""
        events = {e for e in events if e.item == last_event.item and e.time <= last_event.time}
        reset_times = [event.time for event in events if event.rating is None]
        ratings = [event.rating for event in events if all(event.time > t for t in reset_times)]
        if not ratings:
            return last_event._replace(rating=None)
        total = sum(ratings) if self.aggregate == "sum" else max(ratings)
        return last_event._replace(rating=max(-(10**6), min(10**6, total)))

    def get_all_ratings(self):
        """Return the current rating of each (user, item) pair."""
        return {
            (user, item): rating
            for user in self.events
            for item, rating in self.get_ratings(user).items()
        }

    def rank_items(self, user, neighbours, at=inf):
        """Return all (item, score) pairs, best first, for (neighbour, coefficient) pairs."""
        scores = defaultdict(int)
        for neighbour, coefficient in neighbours:
            for item, rating in self.get_ratings(neighbour, at).items():
                if rating >= self.min_rating:
                    scores[item] += coefficient * rating
        return self._rank_eligible_items(scores, self.get_ratings(user, at))

    def rank_popular_items(self, user):
        """Return the (item, like count) pairs eligible for `user`, best first."""
        counts = defaultdict(int)
        for (_, item), rating in self.get_all_ratings().items():
            if rating > 0 and rating >= self.min_rating:
                counts[item] += 1
        return self._rank_eligible_items(counts, self.get_ratings(user))

    def rank_trending_items(self, user, at=inf, window=8000):
        """Return the (item, trending score) pairs eligible for `user`, best first."""
        likes = [
            event
            for rater in self.events
            for event in self._get_rating_events(rater, at)
            if event.rating > 0 and event.rating >= self.min_rating
        ]
        times = sorted(like.time for like in likes)
        scores = defaultdict(float)
        for like in likes:
            later_count = len(times) - bisect_right(times, like.time)
            scores[like.item] += 1 / len(likes)
            if like.time > -inf and later_count < window:
                scores[like.item] += 2 ** (-later_count / 2000)
        scores = {item: round(score, 9) for item, score in scores.items()}
        return self._rank_eligible_items(scores, self.get_ratings(user, at))

    def get_top_lists(self, neighbours, at=inf, n=5):
        """Return the non-empty top-`n` list of each user in `neighbours`."""
        lists = {
            user: self.rank_items(user, neighbour_list, at)[:n]
            for user, neighbour_list in neighbours.items()
        }
        return {user: top_list for user, top_list in lists.items() if top_list}

    def find_neighbours(self, user, count, similarity="cosine", at=inf):
        """Return up to `count` users with a positive similarity, most similar first."""
        if similarity == "recent":
            similarities = self._compute_recent_similarities(user, at)
        else:
            user_ratings = self.get_ratings(user)
            similarities = {
                other: round(_compute_similarity(user_ratings, other_ratings, similarity), 9)
                for other in self.events
                if other != user and len(other_ratings := self.get_ratings(other)) >= 2
            }
        ranked = sorted(
            similarities, key=lambda other: (-similarities[other], *get_id_sort_key(other))
        )
        return [other for other in ranked if similarities[other] > 0][:count]

    def _compute_recent_similarities(self, user, at):
        ratings = {rater: self._get_rating_events(rater, at) for rater in self.events}
        own_events = sorted(
            ratings.get(user, ()), key=lambda event: (-event.time, *get_id_sort_key(event.item))
        )
        sums = defaultdict(float)
        for own in own_events[:50]:
            lag = len({event.time for event in own_events if event.time > own.time})
            if lag > 7:
                break
            raters = sorted(
                (-event.time, get_id_sort_key(rater), rater, event.rating)
                for rater, events in ratings.items()
                for event in events
                if event.item == own.item
            )[:500]
            weight = 2 ** (-lag / 1.5) / (1 + len(raters)) ** 0.25
            for *_, rater, rating in raters:
                if rater != user and len(ratings[rater]) >= 2:
                    contrast = 0 if self.aggregate == "sum" else rating
                    agreement = max(0, float((3 * own.rating - contrast) * rating))
                    sums[rater] += weight * agreement / len(ratings[rater]) ** 0.4
        max_sum = max(sums.values(), default=0) or 1
        return {rater: round(total / max_sum, 9) for rater, total in sums.items()}

    def _rank_eligible_items(self, scores, rated_items):
        ranked = sorted(scores.items(), key=lambda pair: (-pair[1], *get_id_sort_key(pair[0])))
        return [
            (item, score)
            for item, score in ranked
            if score > 0 and item not in rated_items and self.items[item].get("available", True)
        ]


def _compute_similarity(left, right, measure):
    common_items = left.keys() & right.keys()
    if measure == "jaccard":
        return len(common_items) / len(left.keys() | right.keys())
    if measure == "pearson" and left:
        left = _centre_ratings(left)
        right = _centre_ratings(right)
    scale = _compute_norm(left) * _compute_norm(right)
    dot_product = sum(left[item] * right[item] for item in common_items)
    return float(dot_product) / scale if scale else 0


def _centre_ratings(ratings):
    """Subtract the mean. The result is scaled by the rating count, so that it stays exact."""
    total = sum(ratings.values())
    return {item: len(ratings) * rating - total for item, rating in ratings.items()}


def _compute_norm(ratings):
    return sqrt(sum(rating * rating for rating in ratings.values()))


def export_rows(recommender, export_kind, **options):
    """Return the rows of a CSV export as dictionaries."""
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as output:
        recommender.export(export_kind, **options)
    output.seek(0)
    return list(csv.DictReader(output))


def export_neighbour_lists(recommender, **options):
    """Return each user's (neighbour, coefficient) pairs."""
    rows = export_rows(recommender, "neighbours", **options)
    return _group_by_user(rows, "neighbour", "coefficient")


def export_top_lists(recommender, **options):
    """Return each user's (item, score) pairs."""
    return _group_by_user(export_rows(recommender, "top5", **options), "item", "score")


def _group_by_user(rows, id_column, value_column):
    lists = defaultdict(list)
    for row in rows:
        lists[row["user"]].append((row[id_column], Decimal(row[value_column])))
    return dict(lists)


def get_item_scores(answer):
    """Return the (item, score) pairs of `answer`, with decimal scores."""
    return [(entry.item, Decimal(str(entry.score))) for entry in answer.items]


def assert_exact(recommender, reference, dates=(), n=5):
    """Assert that the ratings and top-`n` lists equal the reference, now and at each of `dates`."""
    assert export_ratings(recommender) == reference.get_all_ratings()
    neighbours = export_neighbour_lists(recommender)
    assert export_top_lists(recommender) == reference.get_top_lists(neighbours, n=n)
    for at in dates:
        neighbours = export_neighbour_lists(recommender, at=at)
        assert export_top_lists(recommender, at=at) == reference.get_top_lists(neighbours, at, n)


def export_ratings(recommender):
    """Return the current rating of each (user, item) pair."""
    rows = export_rows(recommender, "ratings")
    return {(row["user"], row["item"]): Decimal(row["rating"]) for row in rows}
