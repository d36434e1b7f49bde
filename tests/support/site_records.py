"""Records in the formats of other systems."""

import json

TIME_SECONDS = 1_700_000_000
TIME_TEXT = "2023-11-14T22:13:20Z"
EMAIL = "someone@example.org"
IP_ADDRESS = "192.0.2.7"
_SNOWPLOW_SCHEMA = "iglu:com.snowplowanalytics.snowplow.ecommerce/{}/jsonschema/1-0-2"


def build_segment_event(event, user, *products, time=TIME_TEXT, **properties):
    """Return a `track` call. Several products form an order's array."""
    if len(products) == 1 and event != "Order Completed":
        properties["product_id"] = products[0]
    elif products:
        properties["products"] = [{"product_id": product, "price": 9.5} for product in products]
    return {
        "type": "track",
        "event": event,
        "userId": user,
        "anonymousId": "cookie",
        "timestamp": time,
        "context": {"ip": IP_ADDRESS, "traits": {"email": EMAIL}},
        "properties": properties,
    }


def build_snowplow_line(action, user, *products):
    """Return an enriched e-commerce event as 131 tab-separated fields."""
    entities = [
        {"schema": _SNOWPLOW_SCHEMA.format("product"), "data": {"id": product}}
        for product in products
    ]
    event = {
        "schema": _SNOWPLOW_SCHEMA.format("snowplow_ecommerce_action"),
        "data": {"type": action},
    }
    cells = [""] * 131
    cells[13] = IP_ADDRESS
    cells[15] = user
    cells[52] = json.dumps({"schema": "iglu:a/contexts/jsonschema/1-0-0", "data": entities})
    cells[58] = json.dumps({"schema": "iglu:a/unstruct_event/jsonschema/1-0-0", "data": event})
    cells[124] = "2023-11-14 22:13:20.000"
    cells[126] = "snowplow_ecommerce_action"
    return "\t".join(cells)


def build_row(user, item, rating):
    """Return a database row whose `created_at` is in microseconds."""
    return {"user_id": user, "item_id": item, "rating": rating, "created_at": TIME_SECONDS * 10**6}


def build_change(op, *, before=None, after=None, delay_seconds=0):
    """Return a Debezium envelope that was committed `delay_seconds` after `TIME_SECONDS`."""
    time_ms = (TIME_SECONDS + delay_seconds) * 1000
    source = {"connector": "postgresql", "table": "ratings", "ts_ms": time_ms}
    return {"before": before, "after": after, "source": source, "op": op, "ts_ms": time_ms + 400}


def format_json_lines(records):
    """Return one line of JSON for each record."""
    return "".join(json.dumps(record) + "\n" for record in records)
