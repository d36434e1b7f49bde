"""The options that define an `InputMapping`: `--columns`, `--weights` and `--preset`."""

from collections import Counter
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

import msgspec

from sharding.domain.constants import from_thousandths
from sharding.domain.input_mapping import InputMapping
from streamer.errors import BadUsage, translate_to_usage_error
from streamer.formatting import format_value
from streamer.validation.column_mapping import (
    FORMAT_OPTIONS,
    NO_COLUMN,
    parse_column_overrides,
    split_settings,
)
from streamer.validation.field_paths import check_expression
from streamer.validation.options import validate_choice
from streamer.validation.scalars import parse_rating

OWN_VALUE = "value"  # the weight of an event type whose records have their own rating
NO_TYPE = "(none)"  # the event type of a record that has none
DEBEZIUM = "debezium"
SNOWPLOW = "snowplow"
_OPTION_NAME = "--weights (weights=)"

ColumnsOption = Mapping[str, str] | str | None
WeightsOption = Mapping[str, float | str] | str | None


class Preset(NamedTuple):
    """The default `--columns` and `--weights` of a well-known record format."""

    columns: Mapping[str, str]
    weights: WeightsOption


_SNOWPLOW_VENDOR = "com_snowplowanalytics_snowplow_ecommerce"
PRESETS = {
    "segment": Preset(
        columns={
            "user": "userId|anonymousId",
            "item": "properties.product_id|properties.products[].product_id",
            "rating": "properties.rating",
            "time": "timestamp|originalTimestamp",
            "event": "event|type",
        },
        weights="Product Viewed=1,Product Added=4,Order Completed=10",
    ),
    SNOWPLOW: Preset(
        columns={
            "user": "user_id|domain_userid",
            "item": f"contexts_{_SNOWPLOW_VENDOR}_product_1[].id",
            "time": "derived_tstamp|collector_tstamp",
            "event": f"unstruct_event_{_SNOWPLOW_VENDOR}_snowplow_ecommerce_action_1.type"
            "|event_name",
        },
        weights="product_view=1,add_to_cart=4,transaction=10",
    ),
    DEBEZIUM: Preset(columns={}, weights=None),
}


class MappingOptions(NamedTuple):
    """The arguments of `build_mapping` that the caller specified."""

    columns: ColumnsOption
    weights: WeightsOption
    preset: str | None

    def apply_to(self, mapping: InputMapping) -> InputMapping:
        """Return a snapshot's `mapping` with these options. A preset replaces all of it."""
        if self.preset is not None:
            return build_mapping(*self)
        if self.columns is None and self.weights is None:
            return mapping
        weights = {name: format_weight(weight) for name, weight in mapping.weights.items()}
        return build_mapping(
            mapping.columns if self.columns is None else self.columns,
            weights if self.weights is None else self.weights,
            mapping.preset or None,
        )


def build_mapping(
    columns: ColumnsOption = None, weights: WeightsOption = None, preset: str | None = None
) -> InputMapping:
    """Validate the mapping options.

    Args:
        columns: Field expressions by role, and format options. Each replaces the preset's.
        weights: A rating or "value" by event type. They replace all of the preset's.
        preset: A key of `PRESETS`, or None.

    Returns:
        The mapping. It is implicit unless it reads a rating from a field that it names.

    Raises:
        BadUsage: An option is invalid.
    """
    defaults = Preset(columns={}, weights=None)
    if preset is not None:
        defaults = PRESETS[validate_choice(preset, "--preset (preset=)", list(PRESETS))]
    expressions = {**defaults.columns, **parse_column_overrides(columns)}
    for role, expression in expressions.items():
        check_expression(role, expression)
    parsed_weights = _parse_weights(defaults.weights if weights is None else weights)
    if parsed_weights:
        is_implicit = None not in parsed_weights.values()
    else:
        names_fields = preset is not None or not expressions.keys() <= FORMAT_OPTIONS.keys()
        is_implicit = names_fields and expressions.get("rating", NO_COLUMN) == NO_COLUMN
    return InputMapping(
        columns=expressions, weights=parsed_weights, preset=preset or "", is_implicit=is_implicit
    )


def override_columns(mapping: InputMapping, columns: ColumnsOption) -> InputMapping:
    """Return a deployment's `mapping` for one source, in which `columns` take precedence.

    A source whose rating is named, and whose event type is not, is read without weights.
    """
    overrides = build_mapping(columns).columns
    if not overrides:
        return mapping
    changes: dict[str, object] = {"columns": mapping.columns | overrides}
    if "rating" in overrides and "event" not in overrides:
        changes |= {"weights": {}, "is_implicit": overrides["rating"] == NO_COLUMN}
    mapping = msgspec.structs.replace(mapping, **changes)
    if "event" in overrides:
        check_has_weights(mapping)
    return mapping


def affects_records(mapping: InputMapping) -> bool:
    """Return whether `mapping` has more than the positions and formats of a file's columns."""
    return bool(mapping.weights or mapping.preset) or any(
        value in ("days", "unix") if key in FORMAT_OPTIONS else not value.isdigit()
        for key, value in mapping.columns.items()
    )


def check_has_weights(mapping: InputMapping) -> None:
    """Raise `BadUsage` if `mapping` names the field of the event type, but weighs no type."""
    if mapping.columns.get("event", NO_COLUMN) != NO_COLUMN and not mapping.weights:
        raise BadUsage(
            f"--columns event=... (columns=) requires {_OPTION_NAME}, such as "
            "view=1,purchase=10. `load --dry-run` lists the event types."
        )


def separate_equal_weights(mapping: InputMapping) -> InputMapping:
    """Give each event type a time offset that differs from those of types with the same weight.

    A history does not record types, and the `sum` aggregate counts events with equal times and
    values once. The offsets keep simultaneous events of different types apart.
    """
    type_counts: Counter[int | None] = Counter()
    offsets = {}
    # A type's own value may equal any weight, so those types come last.
    for event_type, weight in sorted(mapping.weights.items(), key=lambda pair: pair[1] is None):
        offset_ms = max(type_counts.values(), default=0) if weight is None else type_counts[weight]
        type_counts[weight] = offset_ms + 1
        if offset_ms:
            offsets[event_type] = offset_ms
    return msgspec.structs.replace(mapping, time_offsets=offsets)


def normalize_event_type(value: object) -> str:
    """Return the name by which `--weights` refers to a value of the event type's field."""
    if isinstance(value, str):
        name = " ".join(value.split())
        # pandas converts a column of integers with nulls to floats, and writes them so.
        return name[:-2] if name.endswith(".0") and name[:-2].isdecimal() else name or NO_TYPE
    return normalize_event_type(str(value)) if isinstance(value, Real) else NO_TYPE


def format_weight(weight: int | None) -> int | float | str:
    """Return a stored weight as `--weights` gives it."""
    return OWN_VALUE if weight is None else from_thousandths(weight)


def describe_mapping(mapping: InputMapping) -> dict[str, str]:
    """Return the options that are set in `mapping`, as text by name."""
    weights = {event_type: format_weight(weight) for event_type, weight in mapping.weights.items()}
    options = {
        "preset": mapping.preset,
        "columns": ",".join(f"{role}={field}" for role, field in mapping.columns.items()),
        "weights": ",".join(f"{event_type}={weight}" for event_type, weight in weights.items()),
    }
    return {name: text for name, text in options.items() if text}


def _parse_weights(weights: WeightsOption) -> dict[str, int | None]:
    if isinstance(weights, str):
        weights = split_settings(weights, option_name=_OPTION_NAME, example="view=1,purchase=10")
    parsed_weights = {}
    for event_type, weight in (weights or {}).items():
        prefix = f"{_OPTION_NAME}: {format_value(event_type)} needs a rating or '{OWN_VALUE}': "
        with translate_to_usage_error(prefix):
            parsed_weights[normalize_event_type(event_type)] = (
                None if weight == OWN_VALUE else parse_rating(weight)
            )
    return parsed_weights
