"""Evaluation sees the ratings that a deployment's aggregate gives."""

from decimal import Decimal
from random import Random

import pytest

from sharding.domain.constants import UNRATE
from streamer import Recommender
from streamer.evaluation.dataset import read_dataset
from tests.support.event_streams import generate_mixed_records
from tests.support.file_helpers import get_event_rows
from tests.support.reference import Reference


@pytest.mark.parametrize("aggregate", ["sum", "max"])
def test_dataset_has_the_totals_at_every_date(aggregate):
    records = generate_mixed_records(Random(0), 400, users=4, items=5, forgets=0, item_changes=0)
    expected = Reference(records, aggregate=aggregate)
    with Recommender.load(records, ":memory:", aggregate=aggregate) as recommender:
        dataset = read_dataset(recommender._backend, None, columns=None, encoding=None)
    assert dataset.settings.aggregate == "latest"
    actual = Reference(
        {
            "op": "unrate" if value == UNRATE else "rate",
            "user": user,
            "item": item,
            "rating": Decimal(value) / 1000,
            "time": time_ms // 1000,
        }
        for user, item, value, time_ms in get_event_rows(dataset.events)
    )
    for user in expected.events:
        for at in range(0, 420, 20):
            assert actual.get_ratings(user, at) == expected.get_ratings(user, at)
