"""The `streamer` command: its output, exit status and start-up imports."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from streamer.cli import main

RATINGS = "user,item,rating,time\nA,X,5,100\nA,Y,4,100\nB,X,5,100\nB,Y,4,100\nB,Z,2.5,200\n"
HEAVY_MODULES = {"numba", "numpy", "kafka", "duckdb", "rich", "redis"}


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """A function that runs the command in this process, in a directory with a loaded store."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ratings.csv").write_text(RATINGS)
    (tmp_path / "items.csv").write_text("item,title,categories\nZ,[red]Z\x1b[2J,Drama\n")

    def invoke_command(command_line, expected_status=0, input=None):
        result = CliRunner().invoke(main, command_line, input, catch_exceptions=False)
        assert result.exit_code == expected_status, result.output
        return result

    assert (
        "Loaded 5 ratings of 3 items by 2 users"
        in invoke_command("load ratings.csv --similarity cosine").stderr
    )
    return invoke_command


def test_top5_prints_table_or_json(run_command):
    assert run_command("top5 A").stdout == "rank  item  score\n   1  Z       7.5\n"
    run_command("items items.csv")
    assert run_command("top5 A").stdout.endswith(" [red]Z\\x1b[2J\n")
    for command_line in ("--format json top5 A --at 1970-01-02", "top5 A --at 86400 --format json"):
        assert json.loads(run_command(command_line).stdout) == {
            "user": "A",
            "at": "1970-01-02T00:00:00Z",
            "known": True,
            "source": "neighbours",
            "items": [{"item": "Z", "score": 7.5, "title": "[red]Z\x1b[2J"}],
        }
    assert "B             2.5            3     7.5" in run_command("top5 A --explain").stdout
    assert "unknown-user is unknown" in run_command("top5 unknown-user").stderr


def test_file_commands_print_counts_as_json(run_command):
    assert (
        json.loads(run_command("load ratings.csv --replace --format json").stdout)["ratings"] == 5
    )
    assert json.loads(run_command("produce ratings.csv --format json").stdout) == {"accepted": 5}
    assert json.loads(run_command("items items.csv --format json").stdout) == {"accepted": 1}


def test_exports_reflect_every_write_command(run_command):
    run_command("rate B V -1 --at 300 --wait")
    run_command("produce -", input='{"user": "B", "item": "W", "rating": 4, "time": 400}\n')
    run_command("unrate B Z --at 500")
    run_command("wait")
    assert run_command("export top5").stdout == "user,rank,item,score\nA,1,W,12\n"
    assert run_command("export top5 --at 450").stdout.endswith("A,1,W,12\nA,2,Z,7.5\n")
    assert "\nB,V,-1,1970-01-01T00:05:00Z\n" in run_command("export ratings").stdout
    run_command("refresh --groups 1x7 --similarity jaccard")
    assert run_command("export neighbours").stdout.splitlines()[:2] == [
        "user,rank,neighbour,similarity,coefficient",
        "A,1,B,0.5,7",
    ]
    assert "Fans:" in run_command("inspect B").stdout
    run_command("forget B")
    status = json.loads(run_command("status --check --format json").stdout)
    assert (status["users"], status["items"], status["ratings"]) == (1, 2, 2)
    assert "1x7" in run_command("status").stdout


def test_bad_row_rejects_whole_file_unless_skipped(run_command, tmp_path):
    (tmp_path / "bad.csv").write_text("user,item,rating\nB,V,1\nB,W,five\n")
    for command_line in (
        "load bad.csv --store new.db",
        "load bad.csv --replace",
        "produce bad.csv",
    ):
        assert "line 3" in run_command(command_line, expected_status=1).stderr
    assert not (tmp_path / "new.db").exists()
    assert len(run_command("export ratings").stdout.splitlines()) == 1 + 5
    for bad_rows_name in ("bad-rows.csv", "bad-rows-2.csv"):
        assert bad_rows_name in run_command("produce bad.csv --skip-bad-rows").stderr
        assert "five" in (tmp_path / bad_rows_name).read_text()
    assert len(run_command("export ratings").stdout.splitlines()) == 1 + 6


@pytest.mark.parametrize(
    ("command_line", "expected_status", "message"),
    [
        ("load ratings.csv", 1, "--replace"),
        ("load missing.csv --replace", 1, "missing.csv"),
        ("load ratings.csv --store no/such/directory.db", 1, "directory.db"),
        ("top5 A --store other.db", 1, "streamer load"),
        ("top5 A --at 2001", 2, "ambiguous"),
        ("top5 A --offset -1", 2, "offset"),
        ("top5 A --kafka 127.0.0.1:1", 2, "need a cluster"),
        ("rate A X five", 1, "not a number"),
        ("rate --wiat A 5", 2, "--wiat"),
        ("wait --timeout nan", 2, "positive number of seconds"),
        ("load ratings.csv --replace --store ''", 2, "cannot be empty"),
        ("export top5 --mahout -o streamer.db", 2, "the store itself"),
        ("export snapshot -o ratings.csv", 2, "not a table"),
        ("export snapshot -o .", 2, "not a file"),
        ("refresh --groups 3", 2, "such as 20x3,80x1"),
        ("worker", 2, "needs no worker"),
        ("export ratings -o out.xlsx", 2, ".csv"),
        ("export snapshot -o streamer.db", 2, "the store itself"),
    ],
)
def test_expected_failure_prints_one_line(run_command, command_line, expected_status, message):
    result = run_command(command_line, expected_status)
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    assert message in result.stderr.splitlines()[-1]
    assert not result.stdout


def test_rules_and_evaluate_of_file_create_no_store(run_command, tmp_path):
    (tmp_path / "streamer.db").unlink()
    (tmp_path / "baskets.txt").write_text("1 2\n1 2\n")
    paths_before = set(tmp_path.iterdir())
    assert "1 => 2" in run_command("rules --baskets baskets.txt").stdout
    output = run_command("evaluate ratings.csv --model popular --holdout 0.5 --hit-rating 1").stdout
    assert "Best by nDCG: popular" in output
    assert set(tmp_path.iterdir()) == paths_before


def test_top5_of_stored_list_imports_no_heavy_module(run_command):
    run_command("rate B W 1")
    output, imported_modules = run_with_import_trace("top5", "A")
    assert "W" in output
    assert "click" in imported_modules
    assert not imported_modules & HEAVY_MODULES


def test_help_shows_defaults_and_imports_no_heavy_module():
    output, imported_modules = run_with_import_trace("train", "--help")
    assert "[default: (cosine)]" in " ".join(output.split())
    assert "click" in imported_modules
    assert not imported_modules & HEAVY_MODULES


def run_with_import_trace(*arguments):
    """Run the command in a subprocess. Return its output and the modules that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "streamer", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return process.stdout, {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
