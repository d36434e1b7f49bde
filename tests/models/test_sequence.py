"""The live models: `sequence` against a naive reference, and both through every interface."""

import json
from collections import defaultdict
from math import inf
from random import Random

import pytest

from sharding.engine import sequence
from streamer import BadUsage, Recommender
from tests.support import event_streams
from tests.support.http_server import ServerProcess
from tests.support.model_helpers import (
    build_catalogue,
    convert_to_columns,
    generate_rows,
    get_scored_items,
    load_recommender,
)
from tests.support.polling import wait_until
from tests.support.reference import Reference, export_top_lists, get_id_sort_key

ROWS = generate_rows(3)
USERS = sorted({row.user for row in ROWS})
LIVE_MODELS = ["sequence", "trending"]
HOUR_SECONDS = 3600
TOLERANCE = 1e-6


class SequenceReference(Reference):
    """The formula of docs/models.md, with a term for each pair of an anchor and a like."""

    def score_sequence(self, user, at, neighbour_count):
        """Return the score of each item that the user's list may contain."""
        histories = {rater: self._get_rating_events(rater, at) for rater in self.events}
        history = histories.get(user, [])
        rated_items = self.get_ratings(user, at)
        similarities = self._compute_recent_similarities(user, at)
        neighbours = self.find_neighbours(user, neighbour_count, "recent", at)
        times = [event.time for rater in [user, *neighbours] for event in histories.get(rater, ())]

        def compute_points(user_weights, anchors, total):
            scores = defaultdict(float)
            for rater, weight in user_weights.items():
                for item, term in self._list_terms(histories[rater], anchors, max(times)):
                    if item not in rated_items:
                        scores[item] += weight * term
            return {item: total * score / sum(scores.values()) for item, score in scores.items()}

        anchors = {
            event.item: float(event.rating) * 2 ** (-lag / 2)
            for event in history
            if (lag := len({other.time for other in history if other.time > event.time})) <= 7
            and self._is_like(event)
        }
        user_weights = {
            rater: similarities[rater]
            * len(rated_items.keys() & self.get_ratings(rater, at)) ** 0.7
            for rater in neighbours
        }
        parts = [compute_points(user_weights, anchors, 100)]
        if not parts[0]:
            return dict(self.rank_trending_items(user, at))
        if len(neighbours) < neighbour_count:
            ranked = sorted(
                parts[0], key=lambda item: (-round(parts[0][item], 9), get_id_sort_key(item))
            )
            likers = {item: self._find_latest_likers(histories, item) for item in ranked[:5]}
            anchors = {item: parts[0][item] / (2 + len(likers[item])) for item in likers}
            user_weights = {rater: 1 for raters in likers.values() for rater in raters}
            parts.append(compute_points(user_weights, anchors, sum(map(parts[0].get, likers))))

        idle_seconds = max(times) - max(event.time for event in history)
        trending_total = 1 + 400 * idle_seconds / (idle_seconds + HOUR_SECONDS)
        unfiltered = Reference(min_rating=self.min_rating)
        unfiltered.events = self.events
        trending = dict(unfiltered.rank_trending_items(None, at))
        scores = {
            item: trending_total * score / sum(trending.values())
            + sum(part.get(item, 0) for part in parts)
            for item, score in trending.items()
        }
        return dict(self._rank_eligible_items(scores, rated_items))

    def _is_like(self, event):
        return event.rating > 0 and event.rating >= self.min_rating

    def _find_latest_likers(self, histories, item):
        raters = sorted(
            (-event.time, get_id_sort_key(rater), rater, self._is_like(event))
            for rater, history in histories.items()
            for event in history
            if event.item == item
        )
        return [rater for *_, rater, is_like in raters[:20] if is_like]

    def _list_terms(self, history, anchors, reference_time):
        times = sorted({event.time for event in history})
        for anchor in (event for event in history if event.item in anchors):
            for like in filter(self._is_like, history):
                distance = times.index(like.time) - times.index(anchor.time)
                if distance > 0:
                    proximity = 0.85**distance
                else:
                    proximity = 0.8 * 0.7**-distance if distance else 0.7
                age_hours = max(0, reference_time - like.time) / HOUR_SECONDS
                weight = anchors[anchor.item] * proximity / (1 + age_hours) ** 0.25
                yield like.item, weight * float(like.rating)


def query_scores(recommender, user, model="sequence", **options):
    return get_scored_items(recommender.top5(user, model=model, **{"n": 100, **options}))


@pytest.mark.parametrize(
    ("seed", "neighbour_count", "options"),
    [(0, 100, {}), (1, 5, {"min_rating": 3}), (2, 100, {"similarity": "cosine"})],
)
def test_sequence_scores_match_reference(monkeypatch, seed, neighbour_count, options):
    monkeypatch.setattr(sequence, "NEIGHBOUR_COUNT", neighbour_count)
    random = Random(seed)
    recommender = Recommender.load(store=":memory:", **options)
    reference = SequenceReference(min_rating=options.get("min_rating"))
    sources = set()
    for start in (0, 200, 400):
        records = event_streams.generate_mixed_records(random, 200, users=40, start=start)
        for record in records:  # times that tie and span hours, and ratings of both signs
            if "time" in record:
                record["time"] = record["time"] // 30 * HOUR_SECONDS
            if "rating" in record:
                record["rating"] = random.choice([-1, 0, 1, 3, 4.5, 5])
        recommender.produce(records)
        reference.apply_records(records)
        for user in ["unknown", *random.sample(sorted(reference.events), 12)]:
            for at in (None, 4 * HOUR_SECONDS):
                answer = recommender.top5(user, at, model="sequence", n=100)
                expected = reference.score_sequence(user, at or inf, neighbour_count)
                assert dict(get_scored_items(answer)) == pytest.approx(expected, abs=TOLERANCE)
                sources.add(answer.source)
    assert sources == {"sequence", "trending"}


def test_sequence_ranks_following_items_by_distance():
    rows = [
        (user, item, 1, 1000 + index)
        for user in "ab"
        for index, item in enumerate(["previous", "anchor", "next", "x", "y", "z", "distant"])
    ]
    recommender = load_recommender(rows)
    recommender.rate("new", "anchor", 1, at=1010)
    items = [item for item, _ in query_scores(recommender, "new")]
    assert items == ["next", "x", "y", "z", "distant", "previous"]


@pytest.mark.parametrize("model", LIVE_MODELS)
def test_explanation_terms_sum_to_score(model):
    recommender = load_recommender(ROWS)
    for user in ["unknown", *USERS[:8]]:
        answer = recommender.top5(user, model=model, explain=True)
        assert get_scored_items(answer) == query_scores(recommender, user, model, n=5) != []
        for entry in answer.items:
            total = sum(reason.points for reason in entry.because)
            assert total == pytest.approx(entry.score, abs=TOLERANCE)
            assert any(reason.item for reason in entry.because) == (answer.source == "sequence")


@pytest.mark.parametrize("model", LIVE_MODELS)
def test_filters_and_pages_select_from_full_list(model):
    recommender = load_recommender(ROWS, items=build_catalogue())
    pairs = query_scores(recommender, "u3", model)
    assert pairs == sorted(pairs, key=lambda pair: (-pair[1], get_id_sort_key(pair[0])))
    assert query_scores(recommender, "u3", model, n=3, offset=2) == pairs[2:5]
    assert query_scores(recommender, "u3", model, exclude=[pairs[0][0]]) == pairs[1:]
    even_pairs = [pair for pair in pairs if int(pair[0]) % 2 == 0]
    assert query_scores(recommender, "u3", model, category="c0") == even_pairs


@pytest.mark.parametrize("model", LIVE_MODELS)
def test_dated_lists_equal_those_of_earlier_ratings_alone(tmp_path, model):
    earlier = load_recommender([row for row in reversed(ROWS) if row.time < 1600])
    with Recommender.load(convert_to_columns(ROWS), tmp_path / "store.db") as recommender:
        for row in ROWS[::5]:
            recommender.rate(row.user, row.item, 1, at=3000)
        for row in ROWS[::7]:
            recommender.unrate(row.user, row.item, at=3001)
    for user in USERS[:6]:
        with Recommender.open(tmp_path / "store.db") as recommender:  # nothing is loaded yet
            expected = query_scores(earlier, user, model)
            assert query_scores(recommender, user, model, at=1600) == expected != []


@pytest.mark.parametrize("at", [None, 1600])
def test_exports_match_queries(at):
    recommender = load_recommender(ROWS)
    known_users = {row.user for row in ROWS if row.time < (at or inf)}
    for model in LIVE_MODELS:
        lists = export_top_lists(recommender, model=model, at=at)
        for user in known_users:
            answer = recommender.top5(user, at, model=model)
            assert [item for item, _ in lists[user]] == [entry.item for entry in answer.items]


@pytest.mark.parametrize("model", LIVE_MODELS)
def test_empty_and_undated_deployments_are_answered(model):
    recommender = Recommender.load(store=":memory:")
    assert recommender.top5("a", model=model).source == "none"
    assert export_top_lists(recommender, model=model) == {}
    recommender = load_recommender([("a", "x", 1), ("b", "x", 1), ("b", "y", 1)])
    assert [item for item, _ in query_scores(recommender, "a", model)] == ["y"]


@pytest.mark.parametrize("model", LIVE_MODELS)
def test_train_stores_nothing_and_rejects_options(model):
    recommender = load_recommender(ROWS)
    assert recommender.train(model).bytes == 0
    assert recommender.status().models == []
    with pytest.raises(BadUsage, match="Remove --keep"):
        recommender.train(model, keep=3)
    with pytest.raises(BadUsage, match="stores nothing"):
        recommender.train(model, as_="other")
    with pytest.raises(BadUsage, match="has no similar items"):
        recommender.similar("1", model=model)


def test_stored_model_hides_live_model_of_same_name():
    recommender = load_recommender(ROWS)
    recommender.train("popular", as_="trending")
    assert query_scores(recommender, "u3", "trending") == query_scores(recommender, "u3", "popular")
    with pytest.raises(BadUsage, match="hides the live model"):
        recommender.train("trending")


def test_cli_and_http_match_library(run_cli, tmp_path):
    with Recommender.load(convert_to_columns(ROWS), tmp_path / "streamer.db") as recommender:
        expected = query_scores(recommender, "u3", n=5)
    assert "needs no training" in run_cli("train", "sequence").stderr
    document = json.loads(run_cli("top5", "u3", "--model=sequence", "--format=json").stdout)
    assert [(entry["item"], entry["score"]) for entry in document["items"]] == expected
    with ServerProcess(tmp_path, "serve", f"--store={tmp_path / 'streamer.db'}") as server:
        assert server.get_json("/users/u3/top5", model="sequence") == document


@pytest.mark.faults
def test_cluster_matches_embedded_sequence_lists(cluster):
    clustered = cluster.load(convert_to_columns(ROWS), shards=4)
    embedded = load_recommender(ROWS)
    cluster.start_workers(2)
    records = event_streams.generate_mixed_records(Random(0), 100, users=40, start=2000)
    for recommender in (clustered, embedded):
        recommender.produce(records)
        recommender.wait(90)

    def has_equal_lists():
        return all(
            query_scores(clustered, user, at=at, timeout=90) == query_scores(embedded, user, at=at)
            for user in USERS[:8]
            for at in (None, 1600)
        )

    wait_until(has_equal_lists)  # `wait` does not cover the other worker's like counts
    expected_lists = export_top_lists(embedded, model="sequence")
    assert export_top_lists(clustered, model="sequence") == expected_lists != {}
