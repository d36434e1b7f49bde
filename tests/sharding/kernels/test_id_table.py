"""Id interning and ordering, compared with a dict and `sorted`."""

from itertools import pairwise
from random import Random

import pytest

from sharding.domain.partitioning import get_id_sort_key
from sharding.kernels.id_table import IdVocabulary, decode_lines, encode_lines


def generate_ids(random, count):
    """Return ids with duplicates, multi-byte characters and prefixes longer than a sort key."""
    prefixes = ["", "shared-prefix-"]
    return [
        random.choice(prefixes) + "".join(random.choices("ab9é語😀", k=random.randint(0, 4)))
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("ids", "lines"), [([], b""), ([""], b"\n"), (["a", "é"], b"a\n\xc3\xa9\n")]
)
def test_lines_end_each_id_with_newline(ids, lines):
    assert encode_lines(ids) == lines
    assert decode_lines(lines) == ids


def test_intern_ids_assigns_codes_in_insertion_order():
    random = Random(0)
    vocabulary = IdVocabulary()
    expected_codes = {}
    for count in (0, 1, 10, 2000, 500):
        ids = generate_ids(random, count)
        codes = vocabulary.intern_ids(ids)
        expected = [expected_codes.setdefault(name, len(expected_codes)) for name in ids]
        assert codes.tolist() == expected
        assert vocabulary.get_ids(codes) == ids
    assert vocabulary.ids == list(expected_codes)


def test_find_codes_does_not_add_unknown_ids():
    vocabulary = IdVocabulary()
    vocabulary.intern_ids(["ab", "c"])
    assert vocabulary.find_codes(["c", "a", "abc", "ab"]).tolist() == [1, -1, -1, 0]
    assert vocabulary.intern_ids(["d"]).tolist() == [2]
    assert len(vocabulary) == 3


def test_get_lines_returns_byte_offsets():
    ids = generate_ids(Random(1), 50)
    vocabulary = IdVocabulary()
    lines = vocabulary.get_lines(vocabulary.intern_ids(ids))
    actual = [lines.text[start:end].decode() for start, end in pairwise(lines.starts)]
    assert actual == [f"{name}\n" for name in ids]


def test_sorted_codes_follow_id_sort_key_as_vocabulary_grows():
    random = Random(2)
    vocabulary = IdVocabulary()
    for _ in range(10):
        vocabulary.intern_ids(generate_ids(random, 100))
        expected = sorted(vocabulary.ids, key=get_id_sort_key)
        assert vocabulary.get_ids(vocabulary.get_sorted_codes()) == expected
