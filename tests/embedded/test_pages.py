"""Filters, the fallback after them, sessions and batches."""

import itertools
import json
from random import Random

import msgspec
import pytest

from streamer import BadUsage, Recommender
from tests.support import event_streams
from tests.support.reference import Reference, export_neighbour_lists, export_rows, get_id_sort_key
from tests.support.shop import ITEMS, RATINGS, get_items

CATEGORIES = ("red", "green", "blue")


@pytest.fixture
def shop(store):
    """The loaded shop. A file is opened anew, so that it starts with no user in memory."""
    with (
        Recommender.load(RATINGS, store, items=ITEMS) as loader,
        loader if store == ":memory:" else Recommender.open(store) as recommender,
    ):
        yield recommender


def generate_page_options(random):
    return {
        "n": random.choice([1, 3, 12]),
        "offset": random.choice([0, 0, 2, 7]),
        "exclude": [str(random.randrange(40)) for _ in range(random.randrange(4))],
        "candidates": random.choice([None, None, list(map(str, random.sample(range(40), 9)))]),
        "category": random.sample(CATEGORIES, random.randrange(3)),
        "category_match": random.choice(["any", "all"]),
        "exclude_category": random.sample(CATEGORIES, random.choice([0, 0, 1])),
        "include_rated": random.random() < 0.3,
        "fill": random.random() < 0.5,
    }


def build_expected_page(reference, catalogue, user, neighbours, fallback_source, options):
    """Return the (item, source) pairs of a page, by the rules of docs/lists.md."""
    owner = None if options["include_rated"] else user
    match = all if options["category_match"] == "all" else any

    def is_eligible(item):
        details = catalogue.get(item, {})
        categories = details.get("categories", ())
        return (
            details.get("available", True)
            and item not in [*options["exclude"], *reference.get_ratings(owner)]
            and item in (options["candidates"] or [item])
            and match([name in categories for name in options["category"]] or [True])
            and set(options["exclude_category"]).isdisjoint(categories)
        )

    is_recent = fallback_source == "trending"
    rank_fallback = reference.rank_trending_items if is_recent else reference.rank_popular_items
    parts = {
        "neighbours": [item for item, _ in reference.rank_items(owner, neighbours)],
        fallback_source: [item for item, _ in rank_fallback(owner)],
    }
    if options["fill"] or options["category"] or options["candidates"]:
        parts["catalogue"] = options["candidates"] or sorted(catalogue, key=get_id_sort_key)
    sources = {}
    for source, items in parts.items():
        if options["fill"] or not sources:
            sources |= {item: source for item in items if is_eligible(item) and item not in sources}
    return list(sources.items())[options["offset"] :][: options["n"]]


@pytest.mark.parametrize(("similarity", "source"), [("recent", "trending"), ("cosine", "popular")])
def test_pages_follow_the_reference(store, similarity, source):
    random = Random(0)
    catalogue = {
        str(item): {
            "op": "item",
            "item": str(item),
            "categories": random.sample(CATEGORIES, random.randrange(3)),
            "available": random.random() < 0.9,
        }
        for item in range(5, 36)
    }
    records = event_streams.generate_ratings(random, 70, users=14) + list(catalogue.values())
    reference = Reference(records)
    first_sources = set()
    with Recommender.load(records, store, groups="2x3", similarity=similarity) as recommender:
        neighbour_lists = export_neighbour_lists(recommender)
        for _ in range(400):
            user = f"u{random.randrange(16)}"
            options = generate_page_options(random)
            neighbours = neighbour_lists.get(user, ())
            expected = build_expected_page(reference, catalogue, user, neighbours, source, options)
            answer = recommender.top5(user, **options)
            pairs = [(entry.item, entry.source or answer.source) for entry in answer.items]
            assert pairs == expected, options
            assert answer.source == (expected[0][1] if expected else "none")
            assert all(bool(entry.source) == options["fill"] for entry in answer.items)
            first_sources.add(answer.source)
    assert first_sources == {"neighbours", source, "catalogue", "none"}


def test_excluding_the_whole_stored_list_gives_the_fallback(shop):
    assert get_items(shop.top5("ann")) == ["stove"]
    answer = shop.top5("ann", exclude="stove")
    assert (answer.source, get_items(answer)) == ("trending", ["pan", "pot"])


@pytest.mark.parametrize("similarity", ["recent", "cosine"])
def test_recommend_answers_from_a_session_and_writes_nothing(store, similarity):
    with Recommender.load(RATINGS, store, items=ITEMS, similarity=similarity) as loader:
        shop = loader if store == ":memory:" else Recommender.open(store)
        answer = shop.recommend(["pot", "unknown-item", "tent"])
        assert (answer.user, answer.known, answer.source) == ("", False, "neighbours")
        assert get_items(answer) == ["rope", "pan", "stove"]
        assert get_items(shop.recommend(["tent"], "ann")) == ["stove"]
        assert "tent" in get_items(shop.recommend("tent", include_rated=True))
        assert get_items(shop.recommend("tent", category="kitchen")) == ["stove"]
        assert get_items(shop.recommend([])) == get_items(shop.top5("unknown"))
        assert shop.status().users == 3
        shop.close()


def test_recommend_weights_the_latest_item_most():
    with Recommender.load(RATINGS, ":memory:", groups="1x1") as shop:
        assert get_items(shop.recommend(["tent", "pot"])) == ["pan"]
        assert get_items(shop.recommend(["pot", "tent"])) == ["rope"]
        assert get_items(shop.recommend(["pot", "tent", "pot"])) == ["pan"]


def test_similar_omits_rated_items_and_fills(shop):
    shop.train("item")
    assert get_items(shop.similar("tent")) == ["rope", "stove"]
    assert get_items(shop.similar("tent", user="ann")) == ["stove"]
    entries = shop.similar("tent", user="ann", n=4, fill=True).items
    assert [(entry.item, entry.source) for entry in entries] == [
        ("stove", "item"),
        ("pan", "trending"),
        ("pot", "trending"),
        ("lamp", "catalogue"),
    ]
    assert shop.top5("ann", model="item", category="new").source == "catalogue"


@pytest.mark.parametrize("options", [{}, {"n": 3, "fill": True}, {"at": 6}])
def test_top5_many_equals_single_queries_in_order(shop, options):
    users = ["cat", "unknown", "ann", "cat"]
    assert shop.top5_many(users, **options) == [shop.top5(user, **options) for user in users]
    assert shop.top5_many([]) == []


def test_to_dict_equals_the_json_form(shop):
    results = [shop.top5("ann", explain=True), shop.status(), shop.inspect("ann"), shop.rules()]
    for result in [*results, shop.ratings("ann")]:
        assert result.to_dict() == json.loads(msgspec.json.encode(result))
    assert shop.top5("ann").to_dict()["items"] == [{"item": "stove", "score": 8, "title": "Stove"}]


def test_user_ratings_are_returned_latest_first_and_exported(shop):
    shop.rate("ann", "lamp", 2.5, 100)
    assert [(rating.item, rating.rating) for rating in shop.ratings("ann").ratings] == [
        ("lamp", 2.5),
        ("rope", 1),
        ("tent", 1),
    ]
    assert shop.ratings("unknown").ratings == []
    rows = export_rows(shop, "ratings", users=["ann", "unknown"])
    assert [(row["user"], row["item"]) for row in rows] == [
        ("ann", item) for item in ("lamp", "rope", "tent")
    ]


def test_exports_take_page_options_and_titles(shop):
    rows = export_rows(shop, "top5", category="kitchen", titles=True)
    assert [tuple(row.values()) for row in rows] == [("ann", "1", "stove", "8", "Stove")]
    rows = export_rows(shop, "top5", n=2, fill=True, users=["ann"], deny=[("ann", "pan")])
    assert [(row["item"], row["source"]) for row in rows] == [
        ("stove", "neighbours"),
        ("pot", "trending"),
    ]
    shop.train("item")
    rows = export_rows(shop, "similar", exclude_category="camping", titles=True)
    assert [(row["item"], row["title"]) for row in rows] == [("pan", "Pot"), ("pot", "Pan")]
    assert export_rows(shop, "top5", category="no such category") == []


@pytest.mark.parametrize("name", ["exclude", "candidates", "category", "exclude_category"])
def test_list_parameter_is_rejected_at_its_limit_without_being_exhausted(shop, name):
    with pytest.raises(BadUsage, match=f"{name} has over 10?,000 values"):
        shop.top5("ann", **{name: itertools.count()})


def test_batches_and_sessions_have_limits(shop):
    with pytest.raises(BadUsage, match="users has over 10,000"):
        shop.top5_many(itertools.count())
    with pytest.raises(BadUsage, match="Split the batch"):
        shop.top5_many(range(2000), n=1000)
    with pytest.raises(BadUsage, match="items has over 1,000"):
        shop.recommend(itertools.count())
    with pytest.raises(BadUsage, match="only to current lists"):
        shop.top5("ann", at=100.0, fill=True)
