"""The behaviour that all models share, including those of other packages."""

import msgspec
import pytest

from streamer import BadUsage, Recommender, StreamerError
from tests.support.model_helpers import (
    build_catalogue,
    convert_to_columns,
    convert_to_rows,
    generate_rows,
    get_scored_items,
    load_recommender,
)
from tests.support.reference import export_rows, export_top_lists, get_id_sort_key, get_item_scores

ROWS = generate_rows(1)
USERS = sorted({row.user for row in ROWS})
MODELS = {
    "item": ("item", {}),
    "item mean": ("item", {"scoring": "mean", "similarity": "tanimoto", "max_user_ratings": 4}),
    "popular": ("popular", {"min_rating": 3}),
    "content": ("content", {}),
    "rules": ("rules", {"min_count": 2, "max_length": 3}),
    "plugin": ("mean", {"damping": 2}),
}
MODEL_NAME = "under-test"


@pytest.fixture(params=MODELS)
def train_model(request, plugin_package):
    """A function that trains one of `MODELS` and stores it as `MODEL_NAME`."""
    kind, options = MODELS[request.param]
    return lambda recommender, at=None: recommender.train(kind, as_=MODEL_NAME, at=at, **options)


@pytest.fixture
def recommender(train_model):
    recommender = load_recommender(ROWS, items=build_catalogue())
    train_model(recommender)
    return recommender


def query_model(recommender, user="u3", n=100, **options):
    return recommender.top5(user, model=MODEL_NAME, n=n, **options)


def query_scores(recommender, **options):
    return get_scored_items(query_model(recommender, **options))


def export_model_lists(recommender, **options):
    return export_top_lists(recommender, model=MODEL_NAME, **options)


def get_rated_items(user):
    return {row.item for row in ROWS if row.user == user}


def test_lists_are_ordered_and_exclude_rated_items(recommender):
    answers = [query_model(recommender, user) for user in USERS]
    assert sum(answer.source == MODEL_NAME for answer in answers) > 25
    for answer in answers:
        pairs = get_scored_items(answer)
        assert pairs == sorted(pairs, key=lambda pair: (-pair[1], get_id_sort_key(pair[0])))
        assert all(score > 0 for _, score in pairs)
        assert get_rated_items(answer.user).isdisjoint(dict(pairs))
        assert answer.known
        assert (answer.built is not None) == (answer.source == MODEL_NAME)


def test_new_ratings_and_availability_apply_without_retraining(recommender):
    original_answer = query_model(recommender)
    first_item, second_item = (entry.item for entry in original_answer.items[:2])
    recommender.rate("u3", first_item, 0)
    recommender.rate("u3", "unknown to the model", 5)
    recommender.items([{"item": second_item, "available": False}])
    excluded_items = {first_item, second_item}
    assert excluded_items.isdisjoint(dict(query_scores(recommender)))
    assert excluded_items.isdisjoint(dict(export_model_lists(recommender, n=100)["u3"]))

    recommender.unrate("u3", first_item)
    recommender.items([{"item": second_item, "available": True}])
    assert query_model(recommender) == original_answer


def test_filters_apply_before_truncation(recommender):
    full_list = query_scores(recommender)
    assert len(full_list) > 7
    top_items = [item for item, _ in full_list[:2]]
    assert query_scores(recommender, n=5, exclude=top_items) == full_list[2:7]
    assert query_scores(recommender, n=2, offset=3) == full_list[3:5]
    odd_items = [(item, score) for item, score in full_list if int(item) % 2]
    assert query_scores(recommender, n=3, category="c1") == odd_items[:3]
    assert query_model(recommender, offset=1000).source == "none"


def test_unknown_user_is_reported_and_gets_list(recommender):
    answer = query_model(recommender, "unknown-user", n=5)
    assert not answer.known
    assert len(answer.items) == 5


def test_explanations_sum_to_score_and_name_rated_items(recommender):
    entries = query_model(recommender, explain=True).items
    assert entries
    for entry in entries:
        assert sum(reason.points for reason in entry.because) == pytest.approx(entry.score)
        for reason in entry.because:
            if reason.item:
                assert set(reason.item.split(" + ")) <= get_rated_items("u3")


@pytest.mark.parametrize("at", [None, 1500])
def test_export_matches_single_queries(train_model, at):
    recommender = load_recommender(ROWS, items=build_catalogue())
    train_model(recommender, at=at)
    answers = [query_model(recommender, user, n=5, at=at) for user in USERS]
    expected = {
        answer.user: get_item_scores(answer) for answer in answers if answer.source == MODEL_NAME
    }
    assert expected
    assert export_model_lists(recommender, at=at) == expected


def test_export_applies_filter_files(recommender, tmp_path):
    full_list = get_item_scores(query_model(recommender))
    allowed_items = [item for item, _ in full_list[1:]]
    paths = {name: tmp_path / name for name in ("users", "items", "deny")}
    paths["users"].write_text("u3\nunknown-user\n")
    paths["items"].write_text("\n".join([*allowed_items, "unknown-item"]))
    paths["deny"].write_text(f"u3,{allowed_items[0]}\nu4,{allowed_items[1]}\nunknown-user,1\n")
    assert export_model_lists(recommender, n=3, **paths) == {"u3": full_list[2:5]}
    assert export_model_lists(recommender, users=[]) == {}
    assert export_model_lists(recommender, items=[]) == {}


def test_dated_queries_never_use_later_ratings(recommender, train_model):
    earlier_rows = [row for row in ROWS if row.time < 1500]
    earlier_recommender = load_recommender(earlier_rows, items=build_catalogue())
    learns_from_ratings = train_model(earlier_recommender).ratings > 0
    assert export_model_lists(recommender, at=1500) == export_model_lists(earlier_recommender) != {}
    if learns_from_ratings:
        with pytest.raises(BadUsage, match=r"streamer train \w+ --at 1970-01-01T00:25:00Z"):
            query_model(recommender, at=1500)
        train_model(recommender, at=1500)
    assert query_scores(recommender, at=1500) == query_scores(earlier_recommender)


def test_stored_model_has_no_user_ids_and_survives_snapshot(train_model, tmp_path):
    columns = convert_to_columns([row._replace(user=f"secret-{row.user}") for row in ROWS])
    store_path = tmp_path / "store.db"
    snapshot_path = tmp_path / "snapshot.db"
    with Recommender.load(columns, store_path, items=build_catalogue()) as original:
        train_model(original)
        expected = query_model(original, "secret-u3")
        original.export("snapshot", snapshot_path)
        with original._backend.open_read_session() as (_, store):
            assert b"secret" not in store.read_model(MODEL_NAME)
    with Recommender.open(store_path) as reopened:
        assert query_model(reopened, "secret-u3") == expected
    restored = Recommender.load(store=":memory:", snapshot=snapshot_path)
    assert query_model(restored, "secret-u3") == expected


@pytest.mark.parametrize("kind", ["item", "popular", "content", "rules", "mean"])
def test_list_contains_only_unrated_item(kind, plugin_package):
    ratings = {"A": {"X": 5, "Y": 4}, "B": {"X": 5, "Y": 4, "Z": 3}}
    items = [{"item": item, "title": "film"} for item in "XYZ"]
    recommender = load_recommender(convert_to_rows(ratings), items=items)
    recommender.train(kind)
    answer = recommender.top5("A", model=kind)
    assert answer.source == kind
    assert [entry.item for entry in answer.items] == ["Z"]


def test_training_without_ratings_gives_empty_lists(train_model):
    recommender = Recommender.load(store=":memory:", items=build_catalogue())
    train_model(recommender)
    assert query_model(recommender).items == []
    assert export_rows(recommender, "top5", model=MODEL_NAME) == []


def test_removal_counts_as_training_event():
    recommender = load_recommender(ROWS)
    recommender.unrate(ROWS[0].user, ROWS[0].item, at=3000)
    recommender.train("item")
    with pytest.raises(BadUsage, match="was trained on events up to 1970-01-01T00:50:00Z"):
        recommender.top5("u3", at=3000, model="item")
    assert recommender.top5("u3", at=3001, model="item").items


def test_retrained_model_is_visible_to_other_connections(tmp_path):
    store_path = tmp_path / "store.db"
    with (
        Recommender.load(convert_to_columns(ROWS), store_path) as writer,
        Recommender.open(store_path) as reader,
    ):
        for options in ({}, {"similarity": "cooccurrence"}):
            writer.train("item", **options)
            assert reader.top5("u3", model="item") == writer.top5("u3", model="item")


def test_popular_model_equals_fallback_and_needs_no_training():
    recommender = load_recommender(ROWS, similarity="cosine")
    untrained_answer = recommender.top5("unknown-user", model="popular")
    assert untrained_answer == recommender.top5("unknown-user")
    expected = get_item_scores(recommender.top5("u3", model="popular"))
    assert export_top_lists(recommender, model="popular")["u3"] == expected

    recommender.train("popular")
    assert recommender.top5("unknown-user", model="popular").items == untrained_answer.items

    recommender.train("popular", min_rating=4)
    for entry in recommender.top5("unknown-user", model="popular").items:
        assert entry.score == sum(row.item == entry.item and row.rating >= 4 for row in ROWS)


@pytest.mark.parametrize("at", [None, 1500])
def test_neighbours_export_accepts_same_options(at):
    recommender = load_recommender(ROWS)
    expected = export_top_lists(recommender, at=at, model="neighbours")
    assert export_top_lists(recommender, n=5, at=at) == expected != {}

    full_list = get_item_scores(recommender.top5("u3", n=9, at=at))
    top_item, _ = full_list[0]
    lists = export_top_lists(recommender, n=8, at=at, users=["u3"], deny=[("u3", top_item)])
    assert lists == {"u3": full_list[1:]}


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("als", {}, "must be one of item, popular, content, rules"),
        ("broken", {}, "cannot be loaded"),
        ("content", {}, "no item has a title or a category"),
        ("popular", {"keep": 3}, r"has no option --keep \(keep=\)\. Valid options: --min-rating"),
        ("item", {"keep": 1001}, r"--keep \(keep=\): Expected int <= 1000"),
        ("item", {"similarity": "x"}, r"--similarity \(similarity=\) must be one of cosine"),
        ("item", {"threshold": float("nan")}, "--threshold"),
        ("item", {"min_rating": float("inf")}, "not within"),
        ("item", {"keep": object()}, "keep"),
        ("item", {"boolean": True, "scoring": "mean"}, "every mean is 1"),
        ("item", {"as_": "popular"}, "the name 'popular' is reserved"),
        ("item", {"at": "2001"}, "ambiguous"),
        ("rules", {"min_support": 5}, "--min-support"),
    ],
)
def test_train_rejects_invalid_arguments(kind, options, message, plugin_package):
    with pytest.raises(StreamerError, match=message):
        load_recommender(ROWS).train(kind, **options)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("item", r"not trained\. Run `streamer train item`"),
        ("als", r"no model 'als'\. Valid models: neighbours, item"),
    ],
)
def test_query_rejects_missing_model(model, message):
    with pytest.raises(StreamerError, match=message):
        load_recommender(ROWS).top5("u3", model=model)


def test_similar_rejects_model_without_similarities():
    recommender = load_recommender(ROWS)
    recommender.train("popular")
    with pytest.raises(StreamerError, match="no similar items"):
        recommender.similar("1", model="popular")


@pytest.mark.parametrize(
    ("export_kind", "options", "message"),
    [
        ("ratings", {"model": "item"}, r"--model \(model=\) applies only to `export top5`"),
        ("top5", {"deny": ["u3"]}, "a list of user-item ids"),
    ],
)
def test_export_rejects_invalid_arguments(export_kind, options, message):
    with pytest.raises(StreamerError, match=message):
        load_recommender(ROWS).export(export_kind, **options)


def test_incompatible_or_corrupt_model_requires_retraining():
    recommender = load_recommender(ROWS)
    recommender.train("item")
    with recommender._backend.open_read_session() as (_, store):
        encoded = store.read_model("item")
    fields = msgspec.msgpack.decode(encoded)
    invalid_encodings = [
        encoded[:-9],
        msgspec.msgpack.encode(fields | {"format": 2}),
        msgspec.msgpack.encode(fields | {"items": fields["items"][:3]}),
        msgspec.msgpack.encode(fields | {"arrays": {"starts": b"invalid"}}),
    ]
    for revision, invalid_encoding in enumerate(invalid_encodings):
        store.save_model("item", str(revision), invalid_encoding)
        with pytest.raises(StreamerError, match="Train it again"):
            recommender.top5("u3", model="item")
