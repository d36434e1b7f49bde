"""Pages in a cluster, through each interface, with and without workers."""

import json
import time

import pytest

from streamer import Recommender, Unavailable
from tests.support.http_server import ServerProcess
from tests.support.shop import ITEMS, RATINGS, get_items

PAGES = [
    ("ann", {"n": 12, "fill": True}),
    ("ann", {"category": "kitchen", "exclude": ["stove"]}),
    ("cat", {"candidates": ["lamp", "unlisted", "tent"], "fill": True}),
    ("unknown", {"exclude_category": "kitchen"}),
]


def test_pages_are_degraded_without_workers_and_exact_with_them(cluster, run_cli, tmp_path):
    embedded = Recommender.load(RATINGS, ":memory:", items=ITEMS)
    recommender = cluster.load(RATINGS, items=ITEMS, shards=2)
    for deployment in (embedded, recommender):
        deployment.train("item")
    options = {"user": "ann", "fill": True}
    assert recommender.similar("tent", **options).items == embedded.similar("tent", **options).items
    assert recommender.ratings("ann") == embedded.ratings("ann")

    start_time = time.monotonic()
    for user, options in PAGES:
        answer = recommender.top5(user, timeout=60, **options)
        assert answer.degraded
        assert answer.items == embedded.top5(user, **options).items
    assert get_items(recommender.recommend(["pan", "pot"], "ann", timeout=60)) == ["stove"]
    assert time.monotonic() - start_time < 60, "a query waited for its timeout"
    with pytest.raises(Unavailable, match="needs a worker"):
        recommender.top5("ann", at=100.0, timeout=0.1)

    cluster.start_workers(2)
    for user, options in PAGES:
        assert recommender.top5(user, **options) == embedded.top5(user, **options)
    users = ["cat", "ann", "unknown", "bob"]
    expected_lists = [answer.to_dict() for answer in embedded.top5_many(users, fill=True)]
    expected_session = embedded.recommend(["pot", "tent"], "ann", category="kitchen").to_dict()

    def run_json_command(*arguments):
        output = run_cli(*cluster.arguments, "--format=json", *arguments).stdout
        return list(map(json.loads, output.splitlines()))

    assert run_json_command("top5", *users, "--fill") == expected_lists
    arguments = ["recommend", "pot", "tent", "--user=ann", "--category=kitchen"]
    assert run_json_command(*arguments) == [expected_session]
    with ServerProcess(tmp_path, "serve", *cluster.arguments) as server:

        def post_json(path, **body):
            return server.send_request("POST", path, json=body)

        assert post_json("/top5", users=users, fill=True).json() == expected_lists
        session = {"items": ["pot", "tent"], "user": "ann", "category": ["kitchen"]}
        assert post_json("/recommendations", **session).json() == expected_session
        assert post_json("/recommendations", items=["pot"], typo=1).status_code == 400
        assert server.get_json("/users/ann/ratings") == embedded.ratings("ann").to_dict()
        page = {"candidates": ["lamp", "pot"], "fill": True}
        assert server.get_json("/users/ann/top5", **page) == embedded.top5("ann", **page).to_dict()
        cluster.stop_workers()
        assert server.get_json("/users/ann/top5", **page)["degraded"] is True
