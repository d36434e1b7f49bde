"""A mapping gives the same events on every entry point."""

import json
from random import Random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sharding.domain.constants import UNDATED, UNRATE
from streamer import BadInput, BadUsage, Recommender
from streamer.files import read_ratings
from streamer.validation.mapped_records import MappedParser
from streamer.validation.mapping_options import build_mapping
from streamer.validation.record_mapper import RecordMapper
from tests.support.file_helpers import get_event_rows
from tests.support.http_server import ServerProcess
from tests.support.reference import export_ratings, export_rows
from tests.support.site_records import (
    TIME_SECONDS,
    TIME_TEXT,
    build_change,
    build_row,
    build_segment_event,
    build_snowplow_line,
    format_json_lines,
)

TIME_MS = TIME_SECONDS * 1000
NATIVE_RECORD = {"user": "n", "item": "x", "rating": 2.5, "time": TIME_SECONDS}
NATIVE_ROW = ("n", "x", 2500, TIME_MS)
SEGMENT_RECORDS = [
    build_segment_event("Product Viewed", "ann", "hat"),
    build_segment_event("Product Added", None, "hat"),
    build_segment_event("Order Completed", "bob", "hat", "cap"),
    build_segment_event("Products Searched", "bob", query="hats"),
    {"type": "identify", "userId": "bob"},
]
SEGMENT_ROWS = [
    ("ann", "hat", 1000, TIME_MS),
    ("cookie", "hat", 4000, TIME_MS),
    ("bob", "hat", 10_000, TIME_MS),
    ("bob", "cap", 10_000, TIME_MS),
]
SNOWPLOW_PREFIX = "com_snowplowanalytics_snowplow_ecommerce"
CASES = {
    "segment": ({"preset": "segment"}, SEGMENT_RECORDS, SEGMENT_ROWS, 2),
    "native beside a preset": ({"preset": "segment"}, [NATIVE_RECORD], [NATIVE_ROW], 0),
    "nested path without a rating": (
        {"columns": "item=properties.product_id"},
        SEGMENT_RECORDS[:1],
        SEGMENT_ROWS[:1],
        0,
    ),
    "parallel arrays": (
        {"columns": "user=buyer.id,item=lines[].sku,rating=lines[].units"},
        [{"buyer": {"id": 7}, "lines": [{"sku": "a", "units": 2}, {"sku": "b", "units": 3}]}],
        [("7", "a", 2000, UNDATED), ("7", "b", 3000, UNDATED)],
        0,
    ),
    "flattened path": (
        {"columns": "item=properties.id"},
        [{"user": "u", "properties.id": "a"}],
        [("u", "a", 1000, UNDATED)],
        0,
    ),
    "own value": (
        {"weights": "review=value,2=3"},
        [
            {"USER_ID": 1, "ITEM_ID": 1, "EVENT_TYPE": "review", "EVENT_VALUE": 5},
            {"USER_ID": 1, "ITEM_ID": 2, "EVENT_TYPE": 2, "EVENT_VALUE": "ignored"},
            {"USER_ID": 1, "EVENT_TYPE": "watch", "EVENT_VALUE": 0.4},
        ],
        [("1", "1", 5000, UNDATED), ("1", "2", 3000, UNDATED)],
        1,
    ),
    "snowplow": (
        {"preset": "snowplow"},
        [
            {
                "domain_userid": "d",
                "derived_tstamp": TIME_TEXT,
                f"contexts_{SNOWPLOW_PREFIX}_product_1": [{"id": "a"}],
                f"unstruct_event_{SNOWPLOW_PREFIX}_snowplow_ecommerce_action_1": {
                    "type": "add_to_cart"
                },
            },
            {"domain_userid": "d", "event_name": "page_view"},
        ],
        [("d", "a", 4000, TIME_MS)],
        1,
    ),
    "debezium envelope": (
        {"preset": "debezium"},
        [
            build_change("r", after=build_row(1, 10, 5), delay_seconds=99),
            {
                "schema": {},
                "payload": build_change("c", after=build_row(1, 11, 4), delay_seconds=1),
            },
            build_change(
                "u", before=build_row(1, 11, 4), after=build_row(1, 12, 3), delay_seconds=2
            ),
            build_change("d", before=build_row(1, 10, None) | {"created_at": 0}, delay_seconds=3),
            build_change("t"),
        ],
        [
            ("1", "10", 5000, TIME_MS),
            ("1", "11", 4000, TIME_MS + 1000),
            ("1", "11", UNRATE, TIME_MS + 2000),
            ("1", "12", 3000, TIME_MS + 2000),
            ("1", "10", UNRATE, TIME_MS + 3000),
        ],
        1,
    ),
    "flattened deletion without an option": (
        {},
        [build_row(1, 10, 5) | {"__deleted": marker} for marker in ("false", "true")],
        [("1", "10", 5000, TIME_MS), ("1", "10", UNRATE, TIME_MS)],
        0,
    ),
    "epoch days": (
        {"columns": "dates=days"},
        [{"user_id": 1, "item_id": 2, "rating": 3, "date": 19675}],
        [("1", "2", 3000, 19675 * 86_400_000)],
        0,
    ),
}


def parse_records(records, **options):
    parser = MappedParser(build_mapping(**options))
    return parser.parse_messages([json.dumps(record).encode() for record in records])


@pytest.mark.parametrize("name", CASES)
def test_mapping_reads_files_lists_and_messages_alike(name, tmp_path):
    options, records, expected_rows, ignored_count = CASES[name]
    path = tmp_path / "records.jsonl"
    path.write_text(format_json_lines(records))
    for source in (path, records):
        result = read_ratings(source, mapping=build_mapping(**options))
        assert get_event_rows(result.events) == expected_rows
        assert result.ignored_count == ignored_count
    parsed = parse_records(records, **options)
    assert not parsed.rejections
    assert get_event_rows(parsed.events) == expected_rows
    assert sum(parsed.ignored_counts.values()) == ignored_count


@pytest.mark.parametrize("kind", ["parquet", "arrow", "pandas"])
def test_mapping_reads_struct_and_list_columns(kind, tmp_path):
    table = pa.Table.from_pylist(SEGMENT_RECORDS[:4])
    pq.write_table(table, tmp_path / "events.parquet")
    source = {"parquet": tmp_path / "events.parquet", "arrow": table, "pandas": table.to_pandas()}
    result = read_ratings(source[kind], mapping=build_mapping(preset="segment"))
    assert get_event_rows(result.events) == SEGMENT_ROWS


def test_snowplow_tab_separated_events_are_read(tmp_path):
    lines = [build_snowplow_line("transaction", "d", "a", "b"), build_snowplow_line("refund", "d")]
    (tmp_path / "enriched").write_text("\n".join(lines))
    mapping = build_mapping(preset="snowplow")
    expected_rows = [("d", "a", 10_000, TIME_MS), ("d", "b", 10_000, TIME_MS)]
    assert (
        get_event_rows(read_ratings(tmp_path / "enriched", mapping=mapping).events) == expected_rows
    )
    parsed = MappedParser(mapping).parse_messages([line.encode() for line in lines])
    assert get_event_rows(parsed.events) == expected_rows


@pytest.mark.parametrize("as_dataframe", [False, True])
def test_weights_and_alternatives_apply_to_columns(as_dataframe, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(
        "member,cookie,kind,sku,value\n"
        "ann,c1,view,hat,\n,c2,buy,hat,19.99\nann,c1,review,cap,4.5\nann,c1,search,,\n"
    )
    with Recommender.load(
        pd.read_csv(path) if as_dataframe else path,
        ":memory:",
        columns="user=member|cookie,event=kind",
        weights={"view": 1, "buy": 10, "review": "value"},
    ) as recommender:
        expected = {("ann", "hat"): 1, ("c2", "hat"): 10, ("ann", "cap"): 4.5}
        assert export_ratings(recommender) == expected
        assert recommender.status().ignored == 1


@pytest.mark.parametrize(
    ("text", "options", "expected_values"),
    [
        ("USER_ID,ITEM_ID,RATING,__DELETED\n1,2,4,false\n1,2,4,TRUE\n", {}, [4000, UNRATE]),
        ("user,item,event\n1,2,1.0\n1,3,2.0\n", {"weights": "2=5"}, [5000]),
        (
            "userId,event,timestamp,properties.product_id\n1,Product\u00a0Added,2024-01-01,2\n",
            {"preset": "segment"},
            [4000],
        ),
    ],
)
def test_exported_table_is_read_like_its_records(text, options, expected_values, tmp_path):
    (tmp_path / "export.csv").write_text(text)
    events = read_ratings(tmp_path / "export.csv", mapping=build_mapping(**options)).events
    assert events.value.tolist() == expected_values


def test_stored_mapping_applies_to_later_writes_beside_native_ones(tmp_path):
    (tmp_path / "log.csv").write_text("who,what,event\n1,a,view\n1,b,search\n")
    store = tmp_path / "shop.db"
    Recommender.load(
        tmp_path / "log.csv", store, columns="user=1,item=What", weights="view=2"
    ).close()
    with Recommender.open(store) as recommender:
        recommender.produce([{"who": 2, "what": "a", "event": "view"}, NATIVE_RECORD])
        recommender.produce({"what": ["a", "b"], "who": [3, 3], "event": ["view", "scroll"]})
        recommender.produce({"user": [4], "item": ["a"], "rating": [5]})
        recommender.produce({"guest": [5], "what": ["a"], "event": ["view"]}, columns="user=guest")
        recommender.produce([{"op": "unrate", "who": 1, "what": "a"}])
        recommender.export("snapshot", tmp_path / "backup.db")
        expected = {("2", "a"): 2, ("n", "x"): 2.5, ("3", "a"): 2, ("4", "a"): 5, ("5", "a"): 2}
        assert export_ratings(recommender) == expected
        status = recommender.status()
    assert status.ignored == 2
    assert status.settings["columns"] == "user=who,item=what"
    with Recommender.load(None, ":memory:", snapshot=tmp_path / "backup.db") as restored:
        assert restored.status().settings == status.settings


def test_swapped_names_do_not_apply_to_records_with_an_op():
    parsed = parse_records(
        [NATIVE_RECORD, NATIVE_RECORD | {"op": "rate"}], columns="user=item,item=user"
    )
    assert get_event_rows(parsed.events) == [("x", "n", 2500, TIME_MS), NATIVE_ROW]


@pytest.mark.parametrize("has_rating_column", [False, True])
def test_missing_rating_is_one_only_without_a_rating_column(has_rating_column):
    ratings = {"user": [1], "item": [1]} | ({"rating": [5]} if has_rating_column else {})
    with Recommender.load(ratings, ":memory:") as recommender:
        parser = MappedParser(recommender._backend.get_mapping())
    messages = [b'{"user": 1, "item": 2}', b'{"user": 1, "item": 3, "stars": 4}']
    values = parser.parse_messages(messages).events.value.tolist()
    assert values == ([4000] if has_rating_column else [1000, 4000])


def test_epoch_days_are_an_error_that_names_the_option(tmp_path):
    record = {"user_id": 1, "item_id": 2, "rating": 3, "date": 19675}
    (tmp_path / "days.csv").write_text("user_id,item_id,rating,date\n1,2,3,19675\n")
    for source in ([record], tmp_path / "days.csv", pd.DataFrame([record])):
        with pytest.raises(BadInput, match="dates=days"):
            read_ratings(source)
        with Recommender.load(source, ":memory:", columns="dates=days") as recommender:
            assert export_rows(recommender, "ratings")[0]["time"] == "2023-11-14T00:00:00Z"
    for options in ({}, {"preset": "debezium"}):
        assert "dates=days" in parse_records([record], **options).rejections[0].reason


@pytest.mark.parametrize(
    ("options", "record", "reason"),
    [
        ({"preset": "segment"}, build_segment_event("Product Viewed", "u"), "item is missing"),
        (
            {"preset": "segment", "weights": "Product Reviewed=value"},
            build_segment_event("Product Reviewed", "u", "hat"),
            "rating is missing",
        ),
        (
            {"columns": "item=a[],rating=b[]"},
            {"user": 1, "a": [1, 2], "b": [1]},
            "differ in length",
        ),
        ({"columns": "item=a[]"}, {"user": "u" * 2000, "a": [1] * 1000}, "limit of 1 MB"),
        ({"preset": "debezium"}, build_change("d", before={"id": 7}), "REPLICA IDENTITY FULL"),
        ({"preset": "debezium"}, build_change("c"), "no row in 'after'"),
        ({"preset": "segment"}, {"user": "u", "rating": 3}, "item"),
        ({"preset": "segment"}, 7, "must be an object"),
    ],
)
def test_invalid_record_is_rejected_with_its_cause(options, record, reason):
    assert reason in parse_records([record], **options).rejections[0].reason
    with pytest.raises(BadInput, match=reason):
        read_ratings([record], mapping=build_mapping(**options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "event=kind"}, "requires --weights"),
        ({"columns": "item=a[]b"}, "item must be a field"),
        ({"columns": "user=a|"}, "user must be a field"),
        ({"weights": "view"}, "must have the form view=1"),
        ({"weights": "view=often"}, "'view' needs a rating or 'value'"),
        ({"preset": "other"}, "must be one of segment"),
        ({"source_topic": "events"}, "need a cluster"),
    ],
)
def test_invalid_option_is_a_usage_error(options, message):
    with pytest.raises(BadUsage, match=message):
        Recommender.load(None, ":memory:", **options)


def test_dry_run_shows_events_and_counts_and_writes_nothing(run_cli, tmp_path):
    records = [*SEGMENT_RECORDS, build_segment_event("Product Viewed", "ann")]
    (tmp_path / "events.jsonl").write_text(format_json_lines(records))
    output = run_cli("load", "events.jsonl", "--preset", "segment", "--dry-run").stdout
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert f"bob cap 10 {TIME_TEXT}" in lines
    assert {"Product Viewed 2 1", "Products Searched 1 ignored"} <= set(lines)
    assert lines[-2:] == [
        "4 events, 2 ignored, 1 rejected. Nothing was written.",
        "line 6: the item is missing",
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["events.jsonl"]


def test_http_applies_the_stored_mapping(tmp_path):
    Recommender.load(None, tmp_path / "shop.db", preset="segment").close()
    with ServerProcess(tmp_path, "serve", "--store", tmp_path / "shop.db") as server:
        assert server.post_records([*SEGMENT_RECORDS, NATIVE_RECORD]) == {"accepted": 5}
        records = [*SEGMENT_RECORDS[2:], build_segment_event("Product Viewed", "ann")]
        problem = server.post_records(records, expected_status=400)
        assert problem["rejected"] == [{"index": 3, "reason": "the item is missing"}]
        status = server.get_json("/status")
    assert [status["ratings"], status["ignored"]] == [5, 2]


def test_columnar_mapping_equals_mapping_by_record():
    random = Random(0)
    values = [None, "", "a", 7, 1.5, True, {"b": 1}, "Product Added", "Review", TIME_TEXT, 19675]
    records = []
    for _ in range(3000):
        record = build_segment_event(random.choice(["Product Added", "Review"]), "u", "i", rating=3)
        fields = random.choice([record, record["properties"]])
        name = random.choice([*fields, "user", "op", "__deleted", "properties.product_id"])
        fields[name] = random.choice(values)
        records.append(record)
    mapper = RecordMapper(build_mapping(preset="segment", weights="Product Added=4,Review=value"))
    plain_count = 0
    for record, mapped in zip(records, mapper.map_plain_records(records), strict=True):
        if mapped is not None:
            plain_count += 1
            [expected] = mapper.map_record(record)
            assert mapped == [{"rating": None} | expected]
    assert plain_count > 1000
