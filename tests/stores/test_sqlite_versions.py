"""File stores avoid what the newest Python and old SQLite versions reject."""

import re
import sqlite3

from streamer import Recommender

# `sqlite_schema` needs SQLite 3.33, an upsert 3.24, and JSON functions are optional before 3.38.
RECENT_SQL_PATTERN = re.compile(r"sqlite_schema|ON CONFLICT|\bjson_\w+\(|RETURNING", re.IGNORECASE)


def test_store_works_with_keyword_only_connect_and_old_sql(tmp_path, monkeypatch):
    statements = []
    connect = sqlite3.connect

    def connect_like_python_3_15(database, **options):
        connection = connect(database, **options)
        connection.set_trace_callback(statements.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_like_python_3_15)
    ratings = {"user": list("AABB"), "item": list("XYXZ"), "rating": [5, 4, 5, 4]}
    Recommender.load(ratings, tmp_path / "store.db").close()
    with Recommender.open(tmp_path / "store.db") as recommender:
        assert recommender.top5("A").items[0].item == "Z"
        recommender.rate("C", "X", 3)
        recommender.forget("B")
    assert statements
    assert list(filter(RECENT_SQL_PATTERN.search, statements)) == []
