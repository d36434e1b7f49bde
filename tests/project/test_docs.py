"""The docs cover every command, and refer only to things that exist."""

import re

import click
import pytest

from streamer import Recommender
from streamer.cli import main
from tests.support.paths import PROJECT_ROOT

PAGES = [
    PROJECT_ROOT / "README.md",
    PROJECT_ROOT / "CONTRIBUTING.md",
    *sorted((PROJECT_ROOT / "docs").glob("*.md")),
]


@pytest.mark.parametrize("name", sorted(main.commands))
def test_command_has_help_docs_and_a_method(name):
    command = main.commands[name]
    manual = "".join(page.read_text() for page in PAGES)
    assert command.help
    assert name == "demo" or hasattr(Recommender, name)
    assert re.search(rf"(`|streamer ){name}\b", manual)
    for option in command.params:
        if isinstance(option, click.Option):
            assert any(re.search(rf"{flag}\b", manual) for flag in option.opts), option.opts


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_paths_and_cited_tests_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for path in re.findall(r"`((?:sharding|streamer|tests|deploy|benchmarks)/[\w./]*)`", text):
        assert (PROJECT_ROOT / path).exists(), path
    test_sources = "".join(path.read_text() for path in (PROJECT_ROOT / "tests").rglob("*.py"))
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in test_sources, name
