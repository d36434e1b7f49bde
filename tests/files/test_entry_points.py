"""Reader options and reports, through `Recommender`."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from streamer import Recommender
from streamer.errors import BadInput

RATINGS = {"user": list("aabbbb"), "item": [1, 2, 1, 2, 3, 4], "rating": [5, 4, 5, 4, 3, 2]}


def test_item_columns_hint_resolves_the_error(write_file, tmp_path):
    path = write_file("anime_ids,name\n3,Lamp\nNULL,Bad\n")
    with pytest.raises(BadInput, match=r'--item-columns item=N \(item_columns="item=N"\)'):
        Recommender.load(RATINGS, ":memory:", items=path)
    options = {"item_columns": "item=1", "skip_bad_rows": tmp_path / "bad.csv"}
    with Recommender.load(RATINGS, ":memory:", items=path, **options) as recommender:
        assert recommender.top5("a").items[0].title == "Lamp"
    assert "NULL,Bad" in (tmp_path / "bad.csv").read_text()


def test_unmatched_ids_warn_in_load_and_items(write_file, tmp_path, caplog):
    path = write_file("item,title\n3.0,Lamp\n")
    Recommender.load(RATINGS, tmp_path / "store.db", items=path).close()
    with Recommender.open(tmp_path / "store.db") as recommender:
        recommender.items(path)
    assert caplog.text.count("has '3.0' where the ratings have '3'") == 2


def test_export_filters_accept_tables_and_records(tmp_path):
    def convert_to_records(columns):
        return pl.DataFrame(columns).iter_rows(named=True)

    output = tmp_path / "top5.csv"
    with Recommender.load(RATINGS, ":memory:") as recommender:
        for make_table in (dict, pd.DataFrame, pl.DataFrame, pa.table, convert_to_records):
            recommender.export(
                "top5",
                output,
                users=make_table({"user_id": ["a"]}),
                items=make_table({"item": [3, 4]}),
                deny=make_table({"item": [3], "user": ["a"]}),
            )
            assert pl.read_csv(output).select("user", "item").rows() == [("a", 4)]


def test_export_warns_of_unknown_denied_items(tmp_path, caplog):
    with Recommender.load(RATINGS, ":memory:") as recommender:
        recommender.export("top5", tmp_path / "top5.csv", deny=[("a", "3.0")])
    assert "denied items are unknown, such as '3.0'" in caplog.text
