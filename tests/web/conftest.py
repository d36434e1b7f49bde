"""Fixtures: a loaded SQLite deployment, and servers on copies of it."""

import shutil

import pytest

from streamer import Recommender
from tests.support.http_server import API_KEY, ITEMS, RATINGS, ServerProcess


@pytest.fixture(scope="session")
def template_store_path(tmp_path_factory):
    """A deployment with a trained item model. Tests use copies of it."""
    path = tmp_path_factory.mktemp("web") / "template.db"
    with Recommender.load(RATINGS, path, items=ITEMS, groups="3x3,6x1") as recommender:
        recommender.train("item")
    return path


@pytest.fixture
def store_path(template_store_path, tmp_path):
    """A private copy of the deployment."""
    return shutil.copy(template_store_path, tmp_path / "store.db")


def _serve_copy(template_store_path, directory, api_key=None):
    path = shutil.copy(template_store_path, directory / "store.db")
    with ServerProcess(directory, "serve", "--store", path, api_key=api_key) as server:
        server.store_path = path
        yield server


@pytest.fixture(scope="session")
def server(template_store_path, tmp_path_factory):
    """A server without an API key. Tests share it, so each may rely only on its own writes."""
    yield from _serve_copy(template_store_path, tmp_path_factory.mktemp("without_key"))


@pytest.fixture(scope="session")
def server_with_key(template_store_path, tmp_path_factory):
    """A shared server that requires `API_KEY`."""
    yield from _serve_copy(template_store_path, tmp_path_factory.mktemp("with_key"), API_KEY)
