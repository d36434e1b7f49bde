"""The content-based model: cosine similarity of TF-IDF vectors of titles and categories."""

from collections import Counter

import numpy as np

from sharding.domain.catalogue import Item
from sharding.kernels import sparse
from sharding.kernels.sparse import Rows
from streamer.errors import StreamerError
from streamer.models.algorithms.item_knn import (
    NearestItemsModel,
    NearestItemsOptions,
    build_similarity_arrays,
)
from streamer.models.algorithms.tokenizer import tokenize_title
from streamer.models.protocol import Arrays, Training


class ContentModel(NearestItemsModel):
    """Recommends items whose titles and categories resemble those of the user's rated items."""

    options_type = NearestItemsOptions
    learns_from_ratings = False

    @classmethod
    def train(cls, data: Training, options: NearestItemsOptions) -> Arrays:
        """Find each item's nearest items by TF-IDF cosine.

        Raises:
            StreamerError: No item has a title or a category.
        """
        documents = [_count_terms(item) for item in data.items]
        if not any(documents):
            raise StreamerError(
                "no item has a title or a category. Add them with `streamer items` "
                "(Recommender.items)."
            )
        vectors = _build_tf_idf_vectors(documents)
        return build_similarity_arrays(vectors, "cosine", options, data)


def _build_tf_idf_vectors(documents: list[Counter[str]]) -> Rows:
    """Return a row for each document and a column for each distinct term."""
    vocabulary: dict[str, int] = {}
    term_codes = [
        vocabulary.setdefault(term, len(vocabulary)) for document in documents for term in document
    ]
    columns = np.array(term_codes, np.int32)
    term_frequencies = np.array([count for document in documents for count in document.values()])
    lengths = np.array([len(document) for document in documents])
    idf = 1 + np.log((1 + np.count_nonzero(lengths)) / (1 + np.bincount(columns)))
    return Rows(
        starts=sparse.compute_row_starts(lengths),
        columns=columns,
        values=term_frequencies * idf[columns],
        width=len(vocabulary),
    )


def _count_terms(item: Item) -> Counter[str]:
    """Count the title's words and the categories. The category Drama is not the word drama."""
    words = tokenize_title(item.title or "")
    categories = [f"#{name}" for name in item.categories or ()]
    return Counter(words + categories)
