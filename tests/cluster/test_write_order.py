"""Write order relative to a producer with Java's partitioner and a fast clock."""

import time

from tests.support.reference import export_rows

USERS = [f"user{index}" for index in range(24)]


def send_with_fast_clock(cluster, records):
    cluster.send(records, timestamp_ms=int(time.time() * 1000) + 120_000)


def get_ratings(recommender):
    recommender.wait(90)
    return {
        (row["user"], row["item"]): row["rating"] for row in export_rows(recommender, "ratings")
    }


def test_writes_keep_their_order_while_workers_are_behind(cluster):
    recommender = cluster.load()
    for prefix in ("forgotten", "unrated", "rerated"):
        ratings = [{"user": prefix + user, "item": "X", "rating": 5} for user in USERS]
        send_with_fast_clock(cluster, ratings)
    future_time = time.time() + 3600
    cluster.send([{"op": "forget", "user": f"back{user}", "time": future_time} for user in USERS])
    send_with_fast_clock(cluster, [{"op": "item", "item": item, "title": "old"} for item in USERS])
    for user in USERS:
        recommender.forget(f"forgotten{user}")
        recommender.unrate(f"unrated{user}", "X")
        recommender.rate(f"rerated{user}", "X", 1)
        recommender.rate(f"back{user}", "X", 2)
        recommender.rate(f"overridden{user}", "X", 3)
    recommender.items([{"item": item, "title": "new"} for item in USERS])
    cluster.send([{"user": f"overridden{user}", "item": "X", "rating": 4} for user in USERS])
    cluster.send([{"op": "item", "item": item, "title": "newest"} for item in USERS[:12]])
    recommender.produce([{"user": "rater", "item": item, "rating": 5} for item in USERS])
    cluster.start_workers(2)

    expected = {("rater", item): "5" for item in USERS}
    for prefix, rating in ("rerated", "1"), ("back", "2"), ("overridden", "4"):
        expected |= {(prefix + user, "X"): rating for user in USERS}
    assert get_ratings(recommender) == expected
    popular = recommender.top5("unknown", n=30, exclude="X", timeout=30).items
    titles = dict.fromkeys(USERS, "new") | dict.fromkeys(USERS[:12], "newest")
    assert {entry.item: entry.title for entry in popular} == titles


def test_restore_does_not_revive_a_rating_dated_after_forget(cluster, tmp_path):
    recommender = cluster.load()
    send_with_fast_clock(cluster, [{"user": user, "item": "X", "rating": 5} for user in USERS])
    cluster.send([{"op": "forget", "user": user} for user in USERS[:12]])
    for user in USERS[12:-1]:
        recommender.forget(user)
    cluster.start_workers()
    assert get_ratings(recommender) == {(USERS[-1], "X"): "5"}
    recommender.export("snapshot", tmp_path / "backup.db")
    cluster.stop_workers()
    restored = cluster.load(
        snapshot=tmp_path / "backup.db", replace=True, from_="earliest", shards=3
    )
    cluster.start_workers()
    assert get_ratings(restored) == {(USERS[-1], "X"): "5"}


def test_unrate_supersedes_fast_clock_after_its_time_has_passed(cluster):
    recommender = cluster.load()
    rating_time = time.time() + 2
    ratings = [{"user": user, "item": "X", "rating": 5} for user in USERS]
    cluster.send(ratings, timestamp_ms=int(rating_time * 1000))
    for user in USERS[1:]:
        recommender.unrate(user, "X")
    time.sleep(max(0, rating_time - time.time()))
    cluster.start_workers()
    assert get_ratings(recommender) == {(USERS[0], "X"): "5"}


def test_replay_over_a_file_keeps_its_newer_rating_and_repeats_erasures(cluster, redis):
    recommender = cluster.load()
    recommender.rate("A", "X", 1)
    send_with_fast_clock(cluster, [{"user": "raw", "item": "X", "rating": 5}])
    cluster.send([{"op": "forget", "user": "raw"}])
    cluster.start_workers()
    assert get_ratings(recommender) == {("A", "X"): "1"}
    cluster.stop_workers()
    # Release 0.1 stored no provenance.
    redis.execute_command("DEL", *redis.execute_command("KEYS", f"{cluster.name}:*:provenance"))
    newer_rating = {"user": "A", "item": "X", "rating": 4, "time": time.time()}
    reloaded = cluster.load([newer_rating], replace=True, from_="earliest")
    cluster.start_workers()
    assert get_ratings(reloaded) == {("A", "X"): "4"}
