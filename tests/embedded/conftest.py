import pytest


@pytest.fixture(params=[":memory:", "store.db"])
def store(request, tmp_path, monkeypatch):
    """The location of each kind of embedded store, relative to a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    return request.param
