"""Data in each released format must decode completely. Never regenerate a fixture.

Expected values use keyword arguments, so that reordered fields fail and appended ones do not.
"""

import io
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest

from sharding.distributed import messages
from sharding.domain.catalogue import Item
from sharding.domain.constants import FORGET, UNRATE
from sharding.domain.query import Answer, Entry, Query, Reason
from sharding.domain.settings import Settings
from sharding.domain.storage import OutboxMessage, ShardCheckpoint
from sharding.engine.neighbour_lists import NeighbourList
from streamer import BadUsage, Recommender
from streamer.kafka.dead_letters import EVENT_HEADER, RejectedEvent
from streamer.kafka.topics import InputCheckpoint
from streamer.models.training import SerializedModel
from streamer.stores.redis.connection import Deployment
from streamer.stores.redis.query_queue import QueryReply, QueryRequest
from streamer.stores.sqlite.store import SqliteStore
from tests.support.format_fixtures import FIXTURE_DIRECTORY, FORMATS_DIRECTORY, read_fixture
from tests.support.reference import export_neighbour_lists, get_item_scores

SETTINGS = Settings(
    groups="2x3,4x1",
    similarity="pearson",
    min_rating=1500,
    renew="never",
    list_size=7,
    shards=3,
    revision=2,
)
ITEMS = [Item(item="007", title="Café", categories=("Drama", "Noir"), available=False), Item("X")]
NEIGHBOURS = NeighbourList(
    groups="2x3,4x1",
    count_at_search=5,
    ids="B\nZoë\n".encode(),
    similarities=np.array([900_000_000, -250_000_000], "<i4").tobytes(),
)
HISTORY_DELTA = (1000).to_bytes(6, "little") + (4500).to_bytes(4, "little") + b"007\n"
MESSAGES = {
    "routed-items": messages.RoutedItemChanges(
        items=ITEMS, partitions=[1, 2], sequence_numbers=[11, 12]
    ),
    "changes": messages.HistoryUpdate(
        users=["A", "Zoë"],
        erased_at=[500, 600],
        event_counts=[4, 9],
        delta_event_counts=[1, 0],
        deltas=[HISTORY_DELTA, b""],
    ),
    "item-changes": messages.CatalogueUpdate(items=ITEMS, versions=[8, 9]),
    "subscribe": messages.SubscribeRequest(shard=2, users=["A", "Zoë"]),
    "erased": messages.UsersErased(users=["C"]),
    "search": messages.SearchRequest(request_id="abc:1", shard=2, settings=SETTINGS, users=["A"]),
    "found": messages.SearchResponse(request_id="abc:1", shard=1, users=["A"], lists=[NEIGHBOURS]),
    "relist": messages.ReplaceNeighbours(
        settings=SETTINGS, users=["A"], erased_at=[500], lists=[NEIGHBOURS]
    ),
}
WEIGHT_MATRIX_OPTIONS = {
    "keep": 2,
    "threshold": None,
    "scoring": "sum",
    "boolean": False,
    "max_user_ratings": None,
}
MODELS = {
    "item": {
        "options": WEIGHT_MATRIX_OPTIONS
        | {
            "min_rating": 2,
            "similarity": "tanimoto",
            "min_user_ratings": 1,
            "sample": None,
            "seed": 0,
        },
        "built": 1799274269118,
        "latest": 108_000,
        "ratings": 8,
        "arrays": {
            "starts": [0, 2, 4, 4, 6],
            "targets": [1, 3, 3, 0, 1, 0],
            "weights": [500000000, 250000000, 666666667, 500000000, 666666667, 250000000],
            "steps": 10**9,
        },
    },
    "popular": {
        "options": {"min_rating": 2},
        "built": 1799274270334,
        "latest": 108_000,
        "ratings": 8,
        "arrays": {"raters": [3, 3, 0, 2]},
    },
    "content": {
        "options": WEIGHT_MATRIX_OPTIONS | {"min_rating": None},
        "built": 1799274272467,
        "latest": -(2**47),
        "ratings": 0,
        "arrays": {
            "starts": [0, 1, 1, 1, 2],
            "targets": [3, 0],
            "weights": [554205361, 554205361],
            "steps": 10**9,
        },
    },
    "rules": {
        "options": {
            "min_rating": 2,
            "min_support": None,
            "min_count": 2,
            "min_confidence": 0.5,
            "max_length": None,
        },
        "built": 1799274275132,
        "latest": 108_000,
        "ratings": 8,
        "arrays": {
            "starts": [0, 1, 2, 4],
            "targets": [1, 1, 3, 0],
            "weights": [10**9, 666666667, 666666667, 666666667],
            "steps": 10**9,
            "antecedents": [[3], [0], [1]],
        },
    },
}


@pytest.mark.parametrize("as_snapshot", [False, True])
def test_released_file_opens_with_all_data(as_snapshot, tmp_path):
    path = shutil.copy(FORMATS_DIRECTORY / "1.db", tmp_path)
    if as_snapshot:
        recommender = Recommender.load(None, ":memory:", snapshot=path)
    else:
        recommender = Recommender.open(path)
    with recommender:
        assert get_item_scores(recommender.top5("A")) == [("007", 12)]
        assert get_item_scores(recommender.top5("A", 250)) == [("007", 7.5)]
        assert recommender.top5("A", category="Drama", model="item").items[0].title == "Café"
        recommender.rate("C", "X", 1, 399)  # before C was forgotten
        assert not recommender.top5("C").known
        assert recommender.status().ratings == 5


@pytest.mark.parametrize("name", MESSAGES)
def test_inbox_message_decodes(name):
    assert messages.decode_message(read_fixture(f"message-{name}.bin")) == MESSAGES[name]


def test_routed_events_decode():
    message = messages.decode_message(read_fixture("message-routed.bin"))
    assert isinstance(message, messages.RoutedEvents)
    assert message.users == ["A", "Zoë", "C"]
    assert message.items == ["007", "X", ""]
    assert message.rows["partition"].tolist() == [1, 2, 3]
    assert message.rows["sequence_number"].tolist() == [10 << 20, 20 << 20 | 1, 30 << 20 | 2]
    assert message.rows["value"].tolist() == [4500, UNRATE, FORGET]
    assert message.rows["time"].tolist() == [1000, 2000, 3000]


def test_shard_checkpoint_decodes():
    assert msgspec.msgpack.decode(
        read_fixture("checkpoint.msgpack"), type=ShardCheckpoint
    ) == ShardCheckpoint(
        settings=SETTINGS,
        inbox_offset=99,
        completed_offset=97,
        sequence_numbers={1: 11, -2: 12},
        input_offsets={1: 40, 4: 41},
        outbox=[
            OutboxMessage(shards=[0, 2], payload=read_fixture("message-erased.bin"), is_local=True),
            OutboxMessage(
                shards=[1], payload=read_fixture("message-subscribe.bin"), is_local=False
            ),
        ],
        rating_count=1234,
        rejected_count=6,
        item_counts_offset=95,
    )


def test_deployment_record_decodes():
    assert msgspec.json.decode(read_fixture("deployment.json"), type=Deployment) == Deployment(
        generation="0a1b2c3d",
        settings=SETTINGS,
        topic="shop.events",
        topic_id="6f1c2a9e-3b7d-4c58-9e21-0d4f5a6b7c8d",
        columns={"user": "customer"},
        format=1,
    )


def test_dead_letter_header_decodes():
    header = msgspec.json.decode(read_fixture("dead-letter-header.json"), type=RejectedEvent)
    assert EVENT_HEADER == "rejected"
    assert header == RejectedEvent(
        reason="no rating", partition=2, offset=40, index=3, time=1_700_000_000_000
    )


def test_query_request_decodes():
    assert msgspec.msgpack.decode(
        read_fixture("query-request.msgpack"), type=QueryRequest
    ) == QueryRequest(
        reply_to="shop:0a1b2c3d:{queries}:reply:ff",
        query=Query(
            user="Zoë",
            at=250_000,
            n=7,
            offset=2,
            exclude=("X",),
            categories=("Drama",),
            explain=True,
            model="item",
        ),
    )


def test_query_reply_decodes():
    reply = msgspec.msgpack.decode(read_fixture("query-reply.msgpack"), type=QueryReply)
    reason = Reason(neighbour="B", item="X", rating=4.5, coefficient=3, points=13.5)
    assert reply.get_answer() == Answer(
        user="Zoë",
        at="1970-01-01T00:04:10Z",
        known=True,
        source="item",
        items=[Entry(item="007", score=13.5, title="Café", because=[reason])],
        built="2026-01-02T03:04:05Z",
    )


def test_query_error_reply_raises_its_error_class():
    reply = msgspec.msgpack.decode(read_fixture("query-error-reply.msgpack"), type=QueryReply)
    with pytest.raises(BadUsage, match=r"^no such model$"):
        reply.get_answer()


@pytest.mark.parametrize(
    ("kind", "expected_score"),
    [("item", 3.916666668), ("popular", 2), ("content", 2.771026805), ("rules", 0.666666667)],
)
def test_trained_model_decodes_and_serves(kind, expected_score):
    data = read_fixture(f"model-{kind}.msgpack")
    model = msgspec.msgpack.decode(data, type=SerializedModel)
    model.arrays = {name: np.load(io.BytesIO(npy)).tolist() for name, npy in model.arrays.items()}
    assert model == SerializedModel(
        format=1, kind=kind, version=1, items=["X", "Y", "Z", "007"], **MODELS[kind]
    )

    ratings = {"user": ["A", "A", "B"], "item": ["X", "Y", "007"], "rating": [5, 4, 4]}
    with Recommender.load(ratings, ":memory:") as recommender:
        recommender._backend.save_model(kind, "revision", data, generation="")
        entries = recommender.top5("A", model=kind).items
    assert [(entry.item, entry.score) for entry in entries] == [("007", expected_score)]


def test_cluster_snapshot_restores_with_its_input_positions(tmp_path):
    path = Path(shutil.copy(FIXTURE_DIRECTORY / "cluster-snapshot.db", tmp_path))
    with closing(SqliteStore(path)) as store:
        assert store.is_loaded()
        assert store.read_extra("shards") == b"2"
        assert msgspec.json.decode(
            store.read_extra("input"), type=InputCheckpoint
        ) == InputCheckpoint(
            topic="shop.events",
            topic_id="8f9c7011-c717-4167-acf5-48a9361513f5",
            columns={"user": "customer"},
            positions={0: 2, 1: 1},
        )
    with Recommender.load(store=":memory:", snapshot=path) as recommender:
        recommender.rate("D", "X", 1, 299)  # D was erased at 300
        status = recommender.status()
        assert (status.users, status.items, status.ratings, status.models) == (3, 4, 7, ["item"])
        expected_settings = {
            "groups": "1x3,2x1",
            "similarity": "jaccard",
            "min_rating": 1.5,
            "renew": "never",
            "list_size": 7,
        }
        assert status.settings.items() >= expected_settings.items()
        assert export_neighbour_lists(recommender)["A"] == [("B", 3), ("C", 1)]
        assert get_item_scores(recommender.top5("A")) == [("007", 17), ("W", 13.5)]
        assert get_item_scores(recommender.top5("A", 200)) == [("007", 17)]
        assert recommender.top5("A", category="Drama", model="item").items[0].title == "Café Noir"
