"""The fallback list counts only likes: ratings above 0 and not under `min_rating`."""

import msgspec
import numpy as np
import pytest

from sharding.domain.settings import Settings
from sharding.engine import item_counts
from sharding.engine.state import Engine
from streamer import Recommender
from streamer.stores.memory import MemoryStore
from tests.support.model_helpers import convert_to_columns, get_scored_items, load_recommender
from tests.support.reference import export_top_lists


def build_rows(*, dislike, like):
    return [*((user, "bad", dislike) for user in "abc"), ("d", "good", like)]


def query_fallback(recommender, **options):
    return get_scored_items(recommender.top5("unknown-user", **options))


@pytest.mark.parametrize(
    ("dislike", "like", "min_rating"),
    [(-1, 1, None), (0, 0.001, None), (-1, 1, 1), (-1, 1, -5), (2.999, 3, 3)],
)
def test_fallback_omits_disliked_item_and_status_counts_it(dislike, like, min_rating, tmp_path):
    columns = convert_to_columns(build_rows(dislike=dislike, like=like))
    Recommender.load(columns, tmp_path / "store.db", min_rating=min_rating).close()
    with Recommender.open(tmp_path / "store.db") as recommender:
        assert query_fallback(recommender) == [("good", 1)]  # from the stored list
        assert query_fallback(recommender, model="popular") == [("good", 1)]  # from an engine
        status = recommender.status()
    assert status.items == 2
    assert status.ratings == 4


def test_export_of_untrained_popular_model_applies_min_rating():
    rows = [*build_rows(dislike=2, like=3), ("e", "other", 1)]
    recommender = load_recommender(rows, min_rating=3)
    assert export_top_lists(recommender, model="popular")["e"] == [("good", 1)]


def test_fallback_follows_changed_and_removed_ratings():
    recommender = load_recommender(build_rows(dislike=-1, like=1), similarity="cosine")
    recommender.rate("a", "bad", 1)
    recommender.rate("b", "bad", 2)
    recommender.rate("d", "good", -1)
    assert query_fallback(recommender) == [("bad", 2)]
    recommender.unrate("c", "bad")
    recommender.forget("d")
    assert query_fallback(recommender) == [("bad", 2)]
    recommender.forget("a")
    assert query_fallback(recommender) == [("bad", 1)]


def test_stored_counts_list_disliked_items_with_zero():
    recommender = load_recommender(build_rows(dislike=-1, like=1))
    with recommender._backend.open_read_session() as (_, store):
        encoded_counts = store.read_item_counts(0)
    expected_counts = np.array([0, 1], "<i4").tobytes()
    assert msgspec.msgpack.decode(encoded_counts) == [b"bad\ngood\n", expected_counts]
    assert item_counts.count_rated_items([encoded_counts]) == 2


def test_stored_counts_of_first_release_are_read_as_likes():
    encoded_counts = msgspec.msgpack.encode([b"x\ny\n", np.array([3, 1], "<i4").tobytes()])
    store = MemoryStore(Settings(shards=2))
    engine = Engine(store.settings, store, [0])
    engine.set_remote_item_counts([encoded_counts])
    assert engine.count_item_likes()[engine.items.find_codes(["x", "y"])].tolist() == [3, 1]
