"""`export` to streams and to files."""

import io
import os
from tempfile import NamedTemporaryFile

import pytest

from streamer import BadUsage, Recommender, StreamerError

RATINGS = {
    "user": [1, 1, 2, 2, 2, 3, 3],
    "item": [10, 11, 10, 11, 12, 11, 12],
    "rating": [5, 4, 5, 4, 3, 1, 2],
}


@pytest.fixture(scope="module")
def recommender():
    with Recommender.load(RATINGS, ":memory:") as recommender:
        recommender.train("item")
        yield recommender


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("top5", "csv"),
        ("top5", "mahout"),
        ("similar", "json"),
        ("neighbours", "csv"),
        ("ratings", "json"),
        ("rejected", "csv"),
    ],
)
def test_export_to_stream_matches_standard_output(recommender, capsys, kind, format):
    recommender.export(kind, format=format)
    expected = capsys.readouterr().out
    assert expected or kind == "rejected"
    for stream in (io.StringIO(), io.BytesIO(), NamedTemporaryFile("w+"), NamedTemporaryFile()):  # noqa: SIM115
        with stream:
            recommender.export(kind, stream, format=format)
            stream.seek(0)
            assert stream.read() in (expected, expected.encode())
    assert not capsys.readouterr().out


def test_export_rejects_invalid_destination(recommender):
    with pytest.raises(BadUsage, match="a path or a stream"):
        recommender.export("top5", 7)
    with pytest.raises(BadUsage, match="database file"):
        recommender.export("snapshot", io.BytesIO())
    with open(os.devnull) as read_only, pytest.raises(StreamerError, match="not writable"):
        recommender.export("top5", read_only)


@pytest.mark.parametrize(
    ("kind", "name"), [("rejected", "rejected.jsonl"), ("snapshot", "snapshot.db")]
)
def test_export_keeps_old_file_on_failure(recommender, tmp_path, monkeypatch, kind, name):
    def fail_sync(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / name
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(StreamerError, match="No space left"):
        recommender.export(kind, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_snapshot_replaces_a_symlink_and_keeps_its_target(recommender, tmp_path):
    earlier_backup = tmp_path / "monday.db"
    earlier_backup.write_bytes(b"earlier")
    (tmp_path / "latest.db").symlink_to(earlier_backup)
    recommender.export("snapshot", tmp_path / "latest.db")
    assert earlier_backup.read_bytes() == b"earlier"
    assert (tmp_path / "latest.db").read_bytes().startswith(b"SQLite")
