"""API keys with scopes: their configuration, and what each scope allows."""

import asyncio
import json
from contextlib import closing

import pytest

from streamer import BadUsage, Recommender
from streamer.web.api_keys import ApiKeys
from streamer.web.async_backend import AsyncBackend
from streamer.web.routes import OPERATIONS
from streamer.web.scopes import ADMIN_EVENT_REASON, REQUIRED_SCOPES, get_required_scope
from tests.support.http_server import API_KEY, ITEMS, RATINGS, ServerProcess

SCOPED_KEYS = """
    read:secret-read  read:secret-next  write:secret-write
    metrics:secret-metrics  admin:secret-admin  read,write:secret-site==
"""
OPERATIONS_BY_SCOPE = {
    "read": {"top5", "top5_many", "recommend", "similar", "items"},
    "write": {"write", "wait"},
    "metrics": {"metrics", "status"},
}
PROTECTED_OPERATIONS = [
    operation for operation in OPERATIONS if operation.path not in ("/healthz", "/readyz")
]
RATING = {"user": "new", "item": "1", "rating": 5}


def build_headers(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def scoped_server(tmp_path_factory):
    """A server with scoped keys only, whose mapping reads the op from the field `action`."""
    directory = tmp_path_factory.mktemp("scopes")
    path = directory / "store.db"
    columns = "user=actor.id,item=product,rating=stars,op=action"
    with Recommender.load(store=path, columns=columns, items=ITEMS) as recommender:
        recommender.produce(RATINGS)
    setup_code = f"import os; os.environ['STREAMER_API_KEYS'] = {SCOPED_KEYS!r}"
    with ServerProcess(directory, "serve", "--store", path, setup_code=setup_code) as server:
        yield server
    assert "secret-" not in server.log_path.read_text()


def is_known_user(server, user):
    headers = build_headers("secret-admin")
    return server.request_json("GET", f"/users/{user}", headers=headers)["known"]


def test_every_operation_is_classified():
    assert {operation.operation_id for operation in OPERATIONS} <= REQUIRED_SCOPES.keys()
    assert get_required_scope("unclassified") == "admin"


@pytest.mark.parametrize(
    ("key", "scopes"),
    [
        ("secret-read", ["read"]),
        ("secret-next", ["read"]),
        ("secret-write", ["write"]),
        ("secret-metrics", ["metrics"]),
        ("secret-site==", ["read", "write"]),
    ],
)
def test_key_allows_only_the_operations_of_its_scopes(scoped_server, key, scopes):
    allowed_ids = set().union(*(OPERATIONS_BY_SCOPE[scope] for scope in scopes))
    paths = scoped_server.request_json("GET", "/openapi.json", headers=build_headers(key))["paths"]
    for operation in PROTECTED_OPERATIONS:
        path = operation.path.format(id="u1")
        response = scoped_server.send_request(operation.method, path, headers=build_headers(key))
        assert key not in response.text
        if operation.operation_id in allowed_ids:
            assert response.status_code in (200, 400, 415), operation.operation_id
        else:
            [scope] = paths[operation.path][operation.method.lower()]["security"][0]["key"]
            assert response.status_code == 403, operation.operation_id
            assert response.json()["error"].endswith(f"with the scope {scope}")
            assert f'scope="{scope}"' in response.headers["www-authenticate"]
    assert is_known_user(scoped_server, "u1")


@pytest.mark.parametrize("key", ["", "read", "read:secret-read", "secret-rea", API_KEY])
def test_unknown_key_gets_401(scoped_server, key):
    scoped_server.request_json("GET", "/users/u1/top5", 401, headers=build_headers(key))


def test_admin_key_and_unscoped_key_have_all_scopes():
    api_keys = ApiKeys({"STREAMER_API_KEY": " read:a,b ", "STREAMER_API_KEYS": SCOPED_KEYS})
    for key in [b"read:a,b", b"secret-admin"]:
        assert api_keys.get_scopes(key) == {"read", "write", "metrics", "admin"}
    assert api_keys.get_scopes(b"secret-read") == {"read"}


@pytest.mark.parametrize(
    ("user", "record"),
    [
        ("u2", {"op": "forget", "user": "u2"}),
        ("u4", {"action": "forget", "actor": {"id": "u4"}}),
    ],
)
def test_erasure_record_requires_admin(scoped_server, user, record):
    records = [RATING | {"user": f"new-{user}"}, record]
    headers = build_headers("secret-site==")
    problem = scoped_server.request_json("POST", "/ratings", 403, json=records, headers=headers)
    assert problem["rejected"] == [{"index": 1, "reason": ADMIN_EVENT_REASON}]
    assert is_known_user(scoped_server, user)
    assert not is_known_user(scoped_server, f"new-{user}")
    headers = build_headers("secret-admin")
    scoped_server.request_json("POST", "/ratings", json=records, headers=headers)
    assert not is_known_user(scoped_server, user)


def test_write_key_writes_ratings_removals_and_items(scoped_server):
    records = [
        RATING | {"rating": -1_000_000},
        {"op": "unrate", "user": "new", "item": "1"},
        {"op": "item", "item": "1", "title": "Renamed"},
    ]
    headers = build_headers("secret-write")
    body = scoped_server.request_json("POST", "/ratings", json=records, headers=headers)
    assert body == {"accepted": 3}


def test_batch_applies_the_scope_of_each_message(store_path):
    async def write_batch(backend):
        return await asyncio.gather(
            *(
                backend.write_message(json.dumps(record).encode(), is_admin=is_admin)
                for record, is_admin in [
                    ({"op": "forget", "user": "u1"}, True),
                    ({"op": "forget", "user": "u2"}, False),
                    (RATING, False),
                ]
            )
        )

    with Recommender.open(store_path) as recommender:
        with closing(AsyncBackend(recommender._backend)) as backend:
            erased_count, [rejection], rated_count = asyncio.run(write_batch(backend))
        assert (erased_count, rejection.reason, rated_count) == (1, ADMIN_EVENT_REASON, 1)
        known_flags = [recommender.inspect(user).known for user in ["u1", "u2", "new"]]
        assert known_flags == [False, True, True]


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("GET", "/users/u1/top5?explain=true", None),
        ("POST", "/top5", {"users": ["u1", "u5"], "explain": True}),
        ("POST", "/recommendations", {"items": ["1", "2"], "explain": True}),
    ],
)
def test_explanation_names_neighbours_only_for_admin(scoped_server, method, path, body):
    def get_reasons(key):
        result = scoped_server.request_json(method, path, json=body, headers=build_headers(key))
        answers = result if isinstance(result, list) else [result]
        entries = [entry for answer in answers for entry in answer["items"]]
        return [reason for entry in entries for reason in entry["because"]]

    redacted_reasons = get_reasons("secret-read")
    reasons = get_reasons("secret-admin")
    assert reasons
    assert all(reason.pop("neighbour") for reason in reasons)
    assert redacted_reasons == reasons


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("hunter2", "entry 1 .* SCOPES:KEY"),
        ("read:hunter2 write:", "entry 2 .* SCOPES:KEY"),
        ("hunter2:read", "unknown scope"),
        (":hunter2", "unknown scope"),
        ("read,:hunter2", "unknown scope"),
        ("read:hunter2,admin:hunter3", "invalid key"),
        ("read:hunter2é", "invalid key"),
        ("read:hunter2 write:hunter2", "entry 2 .* repeats"),
        ("read:hunter1", "entry 1 .* repeats"),
    ],
)
def test_malformed_keys_are_rejected_at_start(store_path, monkeypatch, entries, message):
    monkeypatch.setenv("STREAMER_API_KEY", "hunter1")
    monkeypatch.setenv("STREAMER_API_KEYS", entries)
    with (
        Recommender.open(store_path) as recommender,
        pytest.raises(BadUsage, match=message) as error,
    ):
        recommender.serve(port=0, ready=pytest.fail)
    assert "hunter" not in str(error.value)
