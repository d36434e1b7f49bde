"""The files in schemas/ are current, and agree with the product's behaviour."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import product

import pytest
from jsonschema import Draft202012Validator

from streamer import Recommender
from streamer.validation.records import RecordParser
from tests.support.http_server import API_KEY, ServerProcess
from tests.support.paths import PROJECT_ROOT

SCHEMA_DIRECTORY = PROJECT_ROOT / "schemas"
MISSING = object()
IDS = ["a", "é/ x", "x" * 256, "x" * 257, "", "a\n", "\x85", 7, -7, 10**30, 1.5, True, [], None]
VALUES_BY_FIELD = {
    "user": IDS,
    "item": IDS,
    "rating": [0, -2.5, 10**6, -(10**6), 10**6 + 1, -1e7, 0.0005, -0.0005, 0.0006, "x", True, None],
    "time": [
        *("2001-01-31", "2001-01-31T12:00:00.5+02:00", "2001-01-31 12:00Z", "978300760"),
        *(978300760, 978300760.5, 978300760000, 0, "2001", "20010131", "soon", "", True, {}, None),
    ],
    "title": ["", "A title", "x" * 100_001, 1, None],
    "categories": [[], ["a", "b"], "a", [1], None],
    "available": [True, False, 0, "yes", None],
    "unknown": [1],
}
VALID_RECORD = {"user": "u", "item": "i", "rating": 1}


def load_validator(name):
    schema = json.loads((SCHEMA_DIRECTORY / name).read_text())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def is_accepted_by_parser(message):
    return not RecordParser().parse_messages([json.dumps(message).encode()]).rejections


def test_schema_files_are_current(server, tmp_path):
    subprocess.run([sys.executable, "-m", "streamer.schemas", tmp_path], check=True, timeout=60)
    generated_files = read_files(tmp_path)
    committed_files = read_files(SCHEMA_DIRECTORY)
    assert generated_files == committed_files, "run `python -m streamer.schemas`"
    assert server.get_json("/openapi.json") == json.loads(committed_files["openapi.json"])


@pytest.mark.parametrize("field", VALUES_BY_FIELD)
def test_event_schema_agrees_with_the_parser_on_fields(field):
    event_validator = load_validator("events.schema.json")
    ops = [MISSING, None, "rate", "unrate", "forget", "item", "like", 1]
    for op, value in product(ops, [*VALUES_BY_FIELD[field], MISSING]):
        fields = VALID_RECORD | {"op": op, field: value}
        record = {name: content for name, content in fields.items() if content is not MISSING}
        for message in (record, [VALID_RECORD, record]):
            assert event_validator.is_valid(message) == is_accepted_by_parser(message), message


@pytest.mark.parametrize("message", [[], [[]], [None], None, 1, "a", {}], ids=str)
def test_event_schema_agrees_with_the_parser_on_message_structure(message):
    assert load_validator("events.schema.json").is_valid(message) == is_accepted_by_parser(message)


@pytest.mark.parametrize(
    ("overrides", "is_accepted"),
    [
        ({"user": "é" * 200}, False),  # JSON Schema counts characters, not bytes
        ({"user": 1.0}, False),  # JSON Schema treats 1.0 as an integer
        ({"time": "9000-01-01"}, False),  # JSON Schema cannot compare with the current time
        ({"rating": "4.5"}, True),  # the parser accepts additional formats
        ({"time": "20010131T1200"}, True),
    ],
)
def test_event_schema_differs_from_the_parser_as_documented(overrides, is_accepted):
    assert is_accepted_by_parser(VALID_RECORD | overrides) == is_accepted
    assert load_validator("events.schema.json").is_valid(VALID_RECORD | overrides) != is_accepted


def test_stored_lists_follow_their_schema(store_path):
    with Recommender.open(store_path) as recommender:
        recommender.rate("newcomer", "unshared", 5)
        recommender.rate("u1", "untitled", 99.125)
    with closing(sqlite3.connect(store_path)) as connection:
        query = "SELECT data FROM lists UNION ALL SELECT data FROM extras WHERE name = 'popular'"
        documents = [json.loads(data) for (data,) in connection.execute(query)]
    assert {"items": [], "rated": ["unshared"]} in documents
    assert any({"item": "untitled", "score": 99.125} in document["items"] for document in documents)
    list_validator = load_validator("list.schema.json")
    assert all(map(list_validator.is_valid, documents))
    assert not list_validator.is_valid({"items": [{"item": 1, "score": 1}]})


def test_requests_generated_from_openapi_cause_no_server_error(store_path, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    with ServerProcess(tmp_path, "serve", "--store", store_path, api_key=API_KEY) as server:
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            SCHEMA_DIRECTORY / "openapi.json",
        ]
        command += ["--url", server.url, "--header", f"Authorization: Bearer {API_KEY}", "--seed=1"]
        command += ["--checks", f"{checks},response_schema_conformance", "--max-examples=20"]
        command += ["--phases=examples,coverage,fuzzing", "--suppress-health-check=all"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        metrics = server.send_request(
            "GET", "/metrics", headers={"Authorization": f"Bearer {API_KEY}"}
        ).text
    assert result.returncode == 0, result.stdout + result.stderr
    for name, status in product(["top5", "write", "similar", "forget"], [200, 400]):
        assert f'operation="{name}",status="{status}"' in metrics
