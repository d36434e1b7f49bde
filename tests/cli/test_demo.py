"""The walkthrough of `streamer demo`."""

import re

VISITOR_STEP_PATTERN = re.compile(r"They give .* \((.*)\) 5 stars:\n((?:  \d .*\n){3})")


def test_demo_shows_list_changes_and_creates_no_files(run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMER_STORE", "redis://127.0.0.1:1")
    monkeypatch.setenv("STREAMER_KAFKA", "127.0.0.1:1")
    output = run_cli("demo").stdout
    visitor_steps = VISITOR_STEP_PATTERN.findall(output)
    assert len({genre for genre, _ in visitor_steps}) == 3
    for genre, listed_films in visitor_steps:
        assert listed_films.count(f"({genre})  new") >= 2
    assert re.search(r"#\d, score \d+ +#\d, score", output)
    assert re.search(r"has [1-9]\d* new neighbours", output)
    assert "This was their list on 2024-07-01" in output
    assert not list(tmp_path.iterdir())
