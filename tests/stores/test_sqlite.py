"""The durability, atomicity and erasure guarantees of a SQLite store."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from random import Random

import pytest

from streamer import Recommender, StreamerError
from streamer.stores.base import FORMAT
from streamer.stores.sqlite.store import SqliteStore
from tests.support import event_streams
from tests.support.reference import Reference, assert_exact, export_rows, get_item_scores

WRITE_VERSION_OFFSET = 18  # in a SQLite file header
ROLLBACK_JOURNAL_VERSION = 1
WAL_VERSION = 2
WRITER_SCRIPT = """
import json, sys
from streamer import Recommender
with Recommender.open(sys.argv[1]) as recommender:
    print(flush=True)
    for line in sys.stdin:
        recommender.rate(*json.loads(line))
        print(flush=True)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def start_writer(path):
    """Start a process that writes each rating it receives, and acknowledges it with a line."""
    command = [sys.executable, "-c", WRITER_SCRIPT, path]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    writer.stdout.readline()
    return writer


def send_ratings(writer, records):
    writer.stdin.writelines(json.dumps(list(record.values())) + "\n" for record in records)
    writer.stdin.flush()


def test_concurrent_writers_lose_no_write_when_one_is_killed(path):
    records = event_streams.generate_ratings(Random(1), 900, users=40, items=80)
    Recommender.load(records[:100], path, groups="2x3,5x1").close()
    with start_writer(path) as closing_writer, start_writer(path) as killed_writer:
        send_ratings(closing_writer, records[100::2])
        send_ratings(killed_writer, records[101::2])
        for _ in records[101::2]:
            assert killed_writer.stdout.readline()
        killed_writer.kill()
        closing_writer.communicate(timeout=120)
    assert closing_writer.returncode == 0
    with Recommender.open(path) as recommender:
        assert_exact(recommender, Reference(records), [500])


def test_killed_writer_ratings_reach_the_next_reader(path):
    Recommender.load(None, path, neighbours_file={"user": ["A"], "neighbour": ["B"]}).close()
    with start_writer(path) as writer:
        send_ratings(writer, [{"user": "B", "item": "Y", "rating": 4}])
        assert writer.stdout.readline()
        writer.kill()
    with Recommender.open(path) as recommender:
        assert get_item_scores(recommender.top5("A")) == [("Y", 12)]


@pytest.mark.parametrize("write_path", ["load", "produce"])
def test_forget_leaves_no_user_data_in_the_files(path, write_path):
    user = "erased-user@example.org"
    other_records = event_streams.generate_ratings(Random(2), 3000, users=200)
    user_records = [
        {"user": user, "item": str(index), "rating": 3.217, "time": index} for index in range(12)
    ]
    initial_records = other_records + user_records if write_path == "load" else other_records
    encoded_rating = (3217).to_bytes(4, "little") + b"11\n"
    user_data = {user.encode(), encoded_rating}

    def find_user_data_on_disk():
        content = b"".join(file.read_bytes() for file in path.parent.iterdir())
        return {value for value in user_data if value in content}

    with Recommender.load(initial_records, path) as recommender:
        recommender.produce(user_records)
        recommender.refresh()
        recommender.rate(user, "12", 1)
        assert recommender.inspect(user).fans
        assert find_user_data_on_disk() == user_data
        with Recommender.open(path) as short_lived:
            short_lived.forget(user)
        recommender.produce(user_records)  # dated before the `forget`, so they are dropped
        assert not find_user_data_on_disk()
        assert_exact(recommender, Reference(other_records))
        recommender.refresh()
    assert not find_user_data_on_disk()


def test_short_lived_process_reads_only_the_required_histories(path, monkeypatch):
    users = [str(index) for index in range(500)]
    ring = {"user": users, "neighbour": users[1:] + users[:1]}
    Recommender.load({"user": users, "item": users}, path, neighbours_file=ring).close()
    requested_keys = []
    read_histories = SqliteStore.read_histories

    def record_and_read_histories(store, keys):
        requested_keys.extend(keys)
        return read_histories(store, keys)

    monkeypatch.setattr(SqliteStore, "read_histories", record_and_read_histories)
    with Recommender.open(path) as recommender:
        recommender.rate("8", "X", 5)
    with Recommender.open(path) as recommender:
        assert get_item_scores(recommender.top5("7")) == [("X", 15), ("8", 3)]
        assert get_item_scores(recommender.top5("7", "2020-01-01")) == [("8", 3)]
    assert len(requested_keys) == 3 + 2


def test_failed_write_is_rolled_back(path, monkeypatch):
    records = event_streams.generate_ratings(Random(3), 300)
    with Recommender.load(records[:100], path) as recommender:
        recommender.produce(records[100:200])
        append_to_journal = SqliteStore.append_to_journal

        def append_and_fail(store, batch):
            append_to_journal(store, batch)
            raise sqlite3.OperationalError("database or disk is full")

        with monkeypatch.context() as patch:
            patch.setattr(SqliteStore, "append_to_journal", append_and_fail)
            with pytest.raises(StreamerError, match="disk is full"):
                recommender.produce(records[200:])
        assert_exact(recommender, Reference(records[:200]))


def test_load_replaces_a_deployment_atomically(path):
    old_records = [{"user": "a", "item": "old"}]
    new_records = [{"user": "a", "item": "new"}]

    def interrupt_load(stage, fraction):
        if stage == "Storing lists":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Recommender.load(old_records, path, progress=interrupt_load)
    assert not list(path.parent.iterdir())
    with Recommender.load(old_records, path) as recommender:
        with pytest.raises(StreamerError, match="--replace"):
            Recommender.load(new_records, path)
        with pytest.raises(KeyboardInterrupt):
            Recommender.load(new_records, path, replace=True, progress=interrupt_load)
        assert [row["item"] for row in export_rows(recommender, "ratings")] == ["old"]
        Recommender.load(new_records, path, replace=True).close()
        assert [row["item"] for row in export_rows(recommender, "ratings")] == ["new"]


def test_load_does_not_modify_a_foreign_file(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE items (name)")
    for content, message in [(path.read_bytes(), "another program's"), (b"a,b,c\n" * 99, "store")]:
        path.write_bytes(content)
        with pytest.raises(StreamerError, match=message):
            Recommender.load(None, path, replace=True)
        assert path.read_bytes() == content


def test_newer_format_is_rejected(path):
    Recommender.load(None, path).close()
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    with pytest.raises(StreamerError, match=rf"format {FORMAT + 1}.*upgrade"):
        Recommender.open(path)


def test_checkpoint_stores_users_that_another_connection_added(path):
    with Recommender.load(None, path) as first, Recommender.open(path) as second:
        first.forget("A")
        second.unrate("A", "X")
        first.rate("B", "X", 1)
        first.wait()
        with Recommender.open(path) as third:
            assert third.top5("A").known


def test_snapshot_is_one_file_and_never_replaces_an_open_store(path):
    with Recommender.load([{"user": "a", "item": "x"}], ":memory:") as source:
        with Recommender.load(None, path), pytest.raises(StreamerError, match="is open"):
            source.export("snapshot", path)
        source.export("snapshot", path)
    # A write-ahead log would need a writable directory.
    assert path.read_bytes()[WRITE_VERSION_OFFSET] == ROLLBACK_JOURNAL_VERSION
    with Recommender.open(path) as snapshot:
        snapshot.rate("a", "y", 1)
        assert snapshot.status().ratings == 2
    assert path.read_bytes()[WRITE_VERSION_OFFSET] == WAL_VERSION
