"""The item and content models, against worked examples, Mahout's values and reference formulas."""

from collections import Counter, defaultdict
from math import log, sqrt

import numpy as np
import pytest

from sharding.domain.constants import BILLION
from sharding.kernels.sparse import Rows
from streamer import BadInput, BadUsage
from streamer.models.algorithms.item_knn import ItemModel, ItemOptions
from streamer.models.algorithms.weight_matrix import encode_weights
from tests.support.model_helpers import (
    convert_to_rows,
    generate_rows,
    get_scored_items,
    load_recommender,
)
from tests.support.reference import export_rows, get_id_sort_key

COOCCURRENCE_RATINGS = {
    1: {101: 5, 102: 3, 103: 2.5},
    2: {101: 2, 102: 2.5, 103: 5, 104: 2},
    3: {101: 2, 104: 4, 105: 4.5, 107: 5},
    4: {101: 5, 103: 3, 104: 4.5, 106: 4},
    5: {101: 4, 102: 3, 103: 2, 104: 4, 105: 3.5, 106: 4},
}
MAHOUT_RATINGS = {
    1: {1: 5, 2: 5, 3: 2},
    2: {1: 2, 3: 3, 4: 5},
    3: {2: 5, 4: 3},
    4: {1: 3, 4: 5},
}
BINARY_A = [0, 1, 0, 0, 1, 1, 0, 1, 0, 1, 1, 1, 0]
BINARY_B = [1, 0, 0, 0, 1, 0, 1, 1, 1, 1, 1, 1, 1]
PREFIX_A = [0, 2, 0, 0, 8, 3, 0, 6, 0, 1]
PREFIX_B = [3, 0, 0, 0, 7, 0, 2, 2, 1, 3]
CATALOGUE = [
    {"item": "1", "title": "Toy Story", "categories": ["Comedy"]},
    {"item": "2", "title": "TOY STORY 2: toy", "categories": ["Comedy", "Family"]},
    {"item": "3", "title": "A Comedy Story", "categories": ["Drama"]},
    {"item": "4", "title": "Heat", "categories": ["Crime"]},
]


def train_item_model(ratings_by_user, **options):
    recommender = load_recommender(convert_to_rows(ratings_by_user))
    recommender.train("item", **options)
    return recommender


def query_scores(recommender, user):
    return get_scored_items(recommender.top5(user, model="item"))


@pytest.fixture
def export_mahout_lines(tmp_path):
    def export_lines(recommender, export_kind, **options):
        path = tmp_path / "part-r-00000"
        recommender.export(export_kind, path, model="item", format="mahout", **options)
        return path.read_text().splitlines()

    return export_lines


def compute_cosine(left, right):
    """The cosine of two {key: value} vectors, rounded like a stored similarity."""
    left_norm = sqrt(sum(value * value for value in left.values()))
    right_norm = sqrt(sum(value * value for value in right.values()))
    dot_product = sum(left[key] * right[key] for key in left.keys() & right.keys())
    return round(dot_product / (left_norm * right_norm), 9)


def find_nearest_by_cosine(vectors, keep):
    """Return each item's `keep` best (item, similarity) pairs."""
    nearest = {}
    for item, vector in vectors.items():
        pairs = [
            (other, compute_cosine(vector, vectors[other])) for other in vectors if other != item
        ]
        pairs.sort(key=lambda pair: (-pair[1], get_id_sort_key(pair[0])))
        nearest[item] = [(other, similarity) for other, similarity in pairs if similarity > 0][
            :keep
        ]
    return nearest


def compute_reference_scores(rows, *, keep, scoring, min_user_ratings, max_user_ratings):
    """Return the item model's positive scores by (user, item), from the documented formula."""
    rated_pairs = {(row.user, row.item) for row in rows}
    ratings_by_user = defaultdict(dict)
    for row in rows:
        if row.rating:
            ratings_by_user[row.user][row.item] = row.rating
    item_vectors = defaultdict(dict)
    for user, ratings in ratings_by_user.items():
        if len(ratings) >= min_user_ratings:
            for item, rating in ratings.items():
                item_vectors[item][user] = rating
    nearest = find_nearest_by_cosine(item_vectors, keep)

    terms_by_pair = defaultdict(list)
    for user, ratings in ratings_by_user.items():
        magnitudes = sorted(map(abs, ratings.values()), reverse=True)
        min_magnitude = min(magnitudes[:max_user_ratings])
        for item, rating in ratings.items():
            if abs(rating) >= min_magnitude:
                for candidate, similarity in nearest.get(item, ()):
                    terms_by_pair[user, candidate].append((rating, similarity))

    scores = {}
    for pair, terms in terms_by_pair.items():
        score = sum(rating * similarity for rating, similarity in terms)
        if scoring == "mean":
            like_count = sum(rating > 0 for rating, _ in terms)
            score = score / sum(similarity for _, similarity in terms) if like_count > 1 else 0
        if score > 1e-9 and pair not in rated_pairs:
            scores[pair] = score
    return scores


def test_cooccurrence_sums_match_worked_example():
    recommender = train_item_model(COOCCURRENCE_RATINGS, similarity="cooccurrence")
    assert [query_scores(recommender, user) for user in COOCCURRENCE_RATINGS] == [
        [("104", 33.5), ("106", 18), ("105", 15.5), ("107", 5)],
        [("106", 20.5), ("105", 15.5), ("107", 4)],
        [("103", 24.5), ("102", 18.5), ("106", 16.5)],
        [("102", 37), ("105", 26), ("107", 9.5)],
        [("107", 11.5)],
    ]


@pytest.mark.parametrize(
    ("similarity", "vector_a", "vector_b", "expected"),
    [
        ("cooccurrence", BINARY_A, BINARY_B, 5),
        ("tanimoto", BINARY_A, BINARY_B, 0.454545455),
        ("cityblock", BINARY_A, BINARY_B, 0.142857143),
        ("loglikelihood", BINARY_A, BINARY_B, 0.03320155369284261),
        ("cosine", [*PREFIX_A, 2, 2, 0], [*PREFIX_B, 2, 1, 1], 0.769846046),
        ("pearson", [*PREFIX_A, 1, 2, 1], [*PREFIX_B, 2, 4, 3], 0.5303300858899108),
        ("euclidean", [*PREFIX_A, 1, 2, 1], [*PREFIX_B, 2, 4, 4], 0.11268865367232477),
    ],
)
def test_similarities_match_mahout(similarity, vector_a, vector_b, expected):
    """Zeros are loaded as ratings and must count as missing. Item c keeps all 13 users in use."""
    ratings = {user: {"a": vector_a[user], "b": vector_b[user], "c": 1} for user in range(13)}
    recommender = train_item_model(ratings, similarity=similarity)
    similarities = dict(get_scored_items(recommender.similar("a")))
    assert similarities["b"] == pytest.approx(expected, abs=1e-9)


def test_top5_export_matches_mahout_recommender_job(export_mahout_lines):
    recommender = train_item_model(MAHOUT_RATINGS, similarity="tanimoto", scoring="mean")
    assert export_mahout_lines(recommender, "top5") == [
        "1\t[4:4.25]",
        "2\t[2:3.3]",
        "3\t[3:4.142857,1:3.6666667]",
        "4\t[2:4.0,3:3.5454545]",
    ]
    filtered_lines = export_mahout_lines(recommender, "top5", n=1, users=[4], deny=[(4, 2)])
    assert filtered_lines == ["4\t[3:3.5454545]"]
    recommender.train("item", similarity="cooccurrence", boolean=True)
    assert export_mahout_lines(recommender, "top5", users=[3]) == ["3\t[1:3.0,3:2.0]"]


def test_similar_export_matches_mahout_item_similarity_job(export_mahout_lines):
    recommender = train_item_model({1: {2: 1, 3: 2}, 2: {1: 1, 3: 1}, 3: {4: 1}})
    assert export_mahout_lines(recommender, "similar") == ["1\t3\t0.447213595", "2\t3\t0.894427191"]

    baskets = [{1, 3}, {2, 3}, {1, 2}, {1, 2, 3}, {2}, {1, 2}]
    ratings = {user: dict.fromkeys(items, 1) for user, items in enumerate(baskets)}
    recommender = train_item_model(ratings, similarity="tanimoto", keep=1)
    assert export_mahout_lines(recommender, "similar") == ["1\t2\t0.5", "1\t3\t0.4"]
    expected_row = {"item": "3", "rank": "1", "similar": "1", "similarity": "0.4"}
    assert export_rows(recommender, "similar")[2] == expected_row

    recommender.train("item", similarity="tanimoto", threshold=0.5)
    assert export_mahout_lines(recommender, "similar") == ["1\t2\t0.5"]
    with pytest.raises(BadUsage, match="would be empty with --threshold"):
        recommender.train("item", threshold=1)


def test_mahout_format_rejects_non_canonical_integer_ids(export_mahout_lines):
    recommender = train_item_model({1: {"007": 1, "7": 1}})
    with pytest.raises(BadInput, match="'007' is not"):
        export_mahout_lines(recommender, "similar")


def test_pruned_rating_still_excludes_its_item():
    recommender = train_item_model(
        MAHOUT_RATINGS, similarity="tanimoto", scoring="mean", max_user_ratings=2
    )
    assert query_scores(recommender, 1) == [("4", 5)]


@pytest.mark.parametrize("seed", range(12))
def test_scores_match_reference_formula(seed):
    rows = generate_rows(seed, item_count=[20, 200][seed % 2], ratings=(-2, 0, 0.5, 1, 3, 3, 5))
    options = {
        "keep": [3, 100, 6][seed % 3],
        "scoring": ["sum", "mean"][seed // 6],
        "min_user_ratings": [1, 1, 4, 1][seed % 4],
        "max_user_ratings": [None, 3, None, 5, 2][seed % 5],
    }
    recommender = load_recommender(rows)
    recommender.train("item", **options)
    exported_rows = export_rows(recommender, "top5", model="item", n=1000)
    assert exported_rows
    scores = {(row["user"], row["item"]): float(row["score"]) for row in exported_rows}
    assert scores == pytest.approx(compute_reference_scores(rows, **options), abs=1e-8)


def test_maximum_ratings_do_not_overflow():
    ratings = {"a": dict.fromkeys(range(50), 10**6), "b": dict.fromkeys(range(51), 10**6)}
    expected_score = pytest.approx(50 * 10**6 * sqrt(0.5))
    assert query_scores(train_item_model(ratings), "a") == [("50", expected_score)]


def test_sampling_is_disabled_by_default_and_seeded():
    recommender = load_recommender(generate_rows(3, user_count=200, item_count=10, max_per_user=8))

    def count_pairs(**options):
        recommender.train("item", similarity="cooccurrence", **options)
        rows = export_rows(recommender, "similar")
        return {(row["item"], row["similar"]): int(row["similarity"]) for row in rows}

    assert count_pairs() == count_pairs(sample=200)
    assert count_pairs(sample=50) == count_pairs(sample=50, seed=0)
    assert count_pairs(sample=50, seed=0) != count_pairs(sample=50, seed=1)
    # An item has about 100 raters, so a pair is retained with a probability of about 1/4.
    assert 0.18 < sum(count_pairs(sample=50).values()) / sum(count_pairs().values()) < 0.32


def test_similar_items_apply_list_filters():
    recommender = train_item_model(COOCCURRENCE_RATINGS, similarity="cooccurrence")
    recommender.items([{"item": "103", "available": False}, {"item": "102", "title": "Two"}])
    answer = recommender.similar(101, n=2, exclude=104)
    assert get_scored_items(answer) == [("102", 3), ("105", 2)]
    assert answer.items[0].title == "Two"
    assert "103" not in {row["similar"] for row in export_rows(recommender, "similar")}

    answer = recommender.similar("unknown-item")
    assert answer.known is False
    assert answer.items == []


def test_content_model_matches_tf_idf_cosine_and_needs_no_ratings():
    documents = {}
    for record in CATALOGUE:
        words = record["title"].lower().replace(":", "").split()
        documents[record["item"]] = Counter(words + record["categories"])
    document_counts = Counter(term for document in documents.values() for term in document)
    idf = {term: 1 + log(5 / (1 + count)) for term, count in document_counts.items()}
    vectors = {
        item: {term: count * idf[term] for term, count in document.items()}
        for item, document in documents.items()
    }
    nearest = find_nearest_by_cosine(vectors, keep=5)

    recommender = load_recommender([("a", "1", 4), ("b", "untitled", 4)], items=CATALOGUE)
    recommender.train("content")
    for item, expected_pairs in nearest.items():
        assert get_scored_items(recommender.similar(item, model="content")) == expected_pairs
    expected_scores = [(item, round(4 * similarity, 9)) for item, similarity in nearest["1"]]
    assert get_scored_items(recommender.top5("a", model="content")) == expected_scores


@pytest.mark.parametrize(
    ("title", "similar_title"),
    [("東京物語", "東京家族"), ("Amélie", "AME\u0301LIE"), ("हिन्दी फ़िल्म", "हिन्दी गाना")],
)
def test_content_model_tokenizes_any_script(title, similar_title):
    items = [
        {"item": "a", "title": title},
        {"item": "b", "title": similar_title},
        {"item": "c", "title": "ह न द lie"},
    ]
    recommender = load_recommender([("u", "a", 1)], items=items)
    recommender.train("content")
    assert [entry.item for entry in recommender.similar("a", model="content").items] == ["b"]


@pytest.mark.parametrize(
    ("item_2_similarities", "expected"), [([0.1, 0.5], {0: 2.8, 1: 2}), ([0.1], {0: 2.8})]
)
def test_mean_scoring_requires_two_terms_like_mahout_reducer(item_2_similarities, expected):
    """Items 2 and 3, rated 1 and 3, are similar to items 0 and 1."""
    entry_count = len(item_2_similarities)
    similarities = Rows(
        starts=np.array([0, 0, 0, entry_count, entry_count + 2]),
        columns=np.array([*range(entry_count), 0, 1], np.int32),
        values=np.array([*item_2_similarities, 0.9, 0.5]),
        width=4,
    )
    model = ItemModel(encode_weights(similarities, BILLION), ItemOptions(scoring="mean"), width=4)
    ratings = Rows(
        starts=np.array([0, 2]),
        columns=np.array([2, 3], np.int32),
        values=np.array([1000, 3000], np.int32),
        width=4,
    )
    scores = model.scores(ratings)
    pairs = zip(scores.columns.tolist(), scores.values, strict=True)
    assert {item: score for item, score in pairs if score} == pytest.approx(expected)
