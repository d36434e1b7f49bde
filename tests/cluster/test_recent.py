"""The `recent` similarity and the trending fallback on several workers."""

from random import Random

import pytest

from streamer.errors import BadUsage
from tests.support import event_streams
from tests.support.polling import wait_until
from tests.support.reference import Reference, assert_exact, export_neighbour_lists


def test_refresh_switches_running_workers_to_recent(cluster):
    random = Random(0)
    reference = Reference(records := event_streams.generate_ratings(random, 400, users=40))
    recommender = cluster.load(records, similarity="cosine", shards=4)
    cluster.start_workers(2)
    assert recommender.top5("unknown").source == "popular"
    with pytest.raises(BadUsage, match="refresh --similarity recent"):
        recommender.top5("u1", model="trending")

    recommender.refresh(similarity="recent")
    records = event_streams.generate_mixed_records(random, 200, users=60, start=400)
    recommender.produce(records)
    reference.apply_records(records)
    recommender.wait(60)
    for index in range(4):  # new users, on different shards, who find each other
        user = f"new{index}"
        for item in ("launch", str(index)):
            record = {"user": user, "item": item, "rating": 5, "time": 1000 + index}
            recommender.produce([record])
            reference.apply_records([record])
            recommender.wait(60)
            neighbours = export_neighbour_lists(recommender).get(user, ())
            expected = reference.find_neighbours(user, 100, "recent")
            assert [neighbour for neighbour, _ in neighbours] == expected
    assert_exact(recommender, reference, [500])

    expected_items = [item for item, _ in reference.rank_trending_items(None)[:5]]

    def has_trending_items(**options):
        answer = recommender.top5("unknown", **options)
        return (answer.source, [entry.item for entry in answer.items]) == (
            "trending",
            expected_items,
        )

    wait_until(has_trending_items)
    wait_until(lambda: has_trending_items(model="trending"))
