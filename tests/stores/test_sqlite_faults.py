"""A file store with a long reader, a full disk, no write access, or damaged bytes."""

import os
import resource
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from streamer import Recommender, StreamerError, Unavailable
from streamer.stores.sqlite.connection import SqliteConnection
from tests.support.forking import CHILD_TIMEOUT_SECONDS, FORK_CONTEXT, run_in_child

USER = "erased-user@example.org"
RATINGS = [
    {"user": user, "item": item}
    for user, items in {USER: "XY", "a": "XY", "b": "XZ"}.items()
    for item in items
]
NOBODY_UID = 65534


@pytest.fixture
def path():
    """A loaded store, outside `tmp_path`, which other users cannot reach."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "store ?#%.db"
        Recommender.load(RATINGS, path, items=[{"item": "X", "title": "A title"}]).close()
        yield path


def is_user_on_disk(path):
    """Search in a subprocess: closing a descriptor here would release SQLite's POSIX locks."""
    return subprocess.run(["grep", "-rqF", USER, path.parent]).returncode == 0


def drop_root_privileges():
    if os.getuid() == 0:
        os.setgid(NOBODY_UID)
        os.setuid(NOBODY_UID)


def test_long_reader_blocks_vacuum_but_not_writes(path):
    with Recommender.open(path) as erasing_recommender, Recommender.open(path) as other_recommender:
        with closing(sqlite3.connect(path)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM state").fetchall()
            erasing_recommender.forget(USER)
            with pytest.raises(Unavailable, match="erased data remains"):
                other_recommender.wait(0.1)
            other_recommender.rate("a", "W", 1)
            assert is_user_on_disk(path)
        other_recommender.wait()
        assert not is_user_on_disk(path)


def test_write_succeeds_when_vacuum_has_no_disk_space(path, caplog):
    with Recommender.open(path) as recommender:
        recommender.items([{"item": str(index), "title": "x" * 1000} for index in range(1000)])

    def write_with_file_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        with Recommender.open(path) as recommender:
            recommender.forget(USER)
        with Recommender.open(path) as recommender:
            recommender.rate("a", "W", 1)
            with pytest.raises(StreamerError, match=r"write is stored.*VACUUM failed"):
                recommender.wait()
        assert "VACUUM failed" in caplog.text

    with run_in_child(write_with_file_size_limit):
        pass
    with Recommender.open(path) as recommender:
        assert recommender.status().ratings == 5
        recommender.wait()
        assert not is_user_on_disk(path)


@pytest.mark.parametrize(
    ("file_mode", "directory_mode"), [(0o444, 0o777), (0o444, 0o555), (0o666, 0o555)]
)
def test_read_only_store_answers_and_gets_no_new_files(path, file_mode, directory_mode):
    with Recommender.open(path) as recommender:
        expected = [recommender.top5("a"), recommender.top5("a", explain=True)]
    path.chmod(file_mode)
    path.parent.chmod(directory_mode)

    def read_store():
        drop_root_privileges()
        with Recommender.open(path) as recommender:
            assert [recommender.top5("a"), recommender.top5("a", explain=True)] == expected
            with pytest.raises(StreamerError, match="read-only"):
                recommender.rate("a", "W", 1)

    with run_in_child(read_store):
        pass
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.getuid() != 0, reason="needs a second uid")
def test_reader_with_another_uid_follows_the_owners_writes(path):
    path.parent.chmod(0o777)
    barrier = FORK_CONTEXT.Barrier(2, timeout=CHILD_TIMEOUT_SECONDS)
    with Recommender.open(path) as recommender:
        recommender.rate("b", "W", 1)
        recommender.top5("a")  # imports what the child may be unable to read

    def read_store():
        drop_root_privileges()
        with Recommender.open(path) as recommender:
            for expected_item in ("Z", "unclosed", "closed"):
                barrier.wait()
                assert expected_item in [entry.item for entry in recommender.top5("a").items]
                barrier.wait()

    def wait_for_child_read():
        barrier.wait()
        barrier.wait()

    with run_in_child(read_store):
        wait_for_child_read()
        with Recommender.open(path) as owner:
            owner.rate("b", "unclosed", 5)
            wait_for_child_read()
            owner.rate("b", "closed", 5)
        wait_for_child_read()
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("target", ["file", "directory"])
def test_unreadable_store_names_the_permissions(path, target):
    path.parent.chmod(0o755)
    (path if target == "file" else path.parent).chmod(0)

    def open_store():
        drop_root_privileges()
        with pytest.raises(StreamerError, match="permissions"):
            Recommender.open(path)

    with run_in_child(open_store):
        pass


def test_connection_flushes_the_drive_cache(path):
    with closing(SqliteConnection(path)) as connection:
        assert connection.get_value("PRAGMA fullfsync") == 1


@pytest.mark.parametrize(
    ("table", "column"),
    [
        ("state", "settings"),
        ("histories", "data"),
        ("neighbours", "data"),
        ("fans", "data"),
        ("lists", "data"),
        ("items", "data"),
        ("extras", "data"),
        ("models", "data"),
    ],
)
def test_damaged_value_raises_an_error_that_names_the_file(path, tmp_path, table, column):
    with Recommender.open(path) as recommender:
        recommender.train("popular")
    for corrupt_value in (
        "x'ffffffffffffffffffffff0aff'",
        "7",
        f"substr({column}, 2, length({column}) - 2)",
    ):
        damaged_path = shutil.copy(path, tmp_path / "damaged.db")
        with closing(sqlite3.connect(damaged_path)) as database, database:
            database.execute(f"UPDATE {table} SET {column} = {corrupt_value}")
        with pytest.raises(StreamerError, match=r"damaged\.db is corrupt"):
            call_every_reader(damaged_path)
    Recommender.load(RATINGS, damaged_path, replace=True).close()


def call_every_reader(path):
    with Recommender.open(path) as recommender:
        recommender.top5("a")
        recommender.inspect("a")
        recommender.top5("a", model="popular")


def test_damaged_snapshot_is_named_and_not_the_new_store(path, tmp_path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE histories SET data = x'00000000000000000000ff0a'")
    with pytest.raises(StreamerError, match=r"%\.db is corrupt"):
        Recommender.load(store=tmp_path / "new.db", snapshot=path)


def test_refresh_does_not_write_a_forgotten_id_again(path):
    with Recommender.open(path) as recommender:
        recommender.forget(USER)
        # Some builds overwrite deleted rows by default, which would hide the id.
        recommender._backend._store.connection.execute("PRAGMA secure_delete = OFF")
        recommender.refresh()
    assert not is_user_on_disk(path)
