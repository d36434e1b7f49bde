"""The result of reading a source of events, and its summary for the user."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sharding.domain.catalogue import Item
from sharding.domain.constants import MERGE, MIN_RATING_VALUE, UNDATED, from_thousandths
from sharding.domain.events import Events
from sharding.domain.input_mapping import InputMapping
from streamer.files.readers.table_reader import describe_column
from streamer.formatting import (
    escape_control_characters,
    format_count,
    format_timestamp,
    format_value,
)
from streamer.validation.column_mapping import (
    RATINGS_COLUMN_ORDER,
    RATINGS_SCHEMA,
)
from streamer.validation.mapping_options import describe_mapping

_FLOAT_TEXT = re.compile(r"\d+\.0|\d(\.\d+)?[eE]\+\d+")


@dataclass
class RatingsReadResult:
    """The content of a ratings source, and how it was interpreted.

    Attributes:
        events: The valid `rate`, `unrate`, `forget` and `merge` rows, in source order.
        items: The valid rows whose op is `item`.
        skipped: The number of bad rows that were skipped.
        column_names: The source's header, or None.
        column_indexes: The 0-based column index of each role that was read.
        notes: Remarks for the user, such as the detected encoding.
        alias_indexes: The indexes of the columns that were merged into a role's column.
        mapping: The mapping with which a deployment reads further records like the source's.
        maps_records: Whether the columns are those of native records that the mapping produced.
        type_counts: The number of records by event type, if types were read.
        ignored_count: The number of records that the mapping ignores.
    """

    events: Events
    items: list[Item]
    skipped_count: int
    column_names: Sequence[str] | None = field(repr=False)
    column_indexes: Mapping[str, int] = field(repr=False)
    notes: Sequence[str] = field(default=(), repr=False)
    alias_indexes: Sequence[int] = field(default=(), repr=False)
    mapping: InputMapping = field(default_factory=InputMapping, repr=False)
    maps_records: bool = field(default=False, repr=False)
    type_counts: Mapping[str, int] = field(default_factory=dict, repr=False)
    ignored_count: int = 0

    def format_summary(self) -> list[str]:
        """Returns printable lines from which a user can verify the column mapping."""
        examples = self._format_first_rating()
        lines = [self._describe_role(role, examples.get(role)) for role in RATINGS_COLUMN_ORDER]
        used_indexes = {*self.column_indexes.values(), *self.alias_indexes}
        ignored_names = [
            name
            for index, name in enumerate(self.column_names or ())
            if name and index not in used_indexes
        ]
        if ignored_names and not self.maps_records:
            lines.append(f"ignored: {format_value(', '.join(ignored_names))}")
        lines.append(self._format_summary())
        for role in RATINGS_SCHEMA.required_roles:
            if _FLOAT_TEXT.fullmatch(examples.get(role, "")):
                lines.append(
                    f"the {role} {examples[role]} is formatted as a float, and is kept verbatim"
                )
        if self.skipped_count:
            lines.append(format_count(self.skipped_count, "bad row") + " skipped")
        if self.ignored_count:
            lines.append(format_count(self.ignored_count, "record") + " of other types ignored")
        return [escape_control_characters(line) for line in (*lines, *self.notes)]

    def _describe_role(self, role: str, example: str | None) -> str:
        if role == "rating" and self.mapping.weights:
            return f"rating: by event type, {describe_mapping(self.mapping)['weights']}"
        if role not in self.column_indexes:
            consequence = ", so every rating is 1" if role == "rating" else ""
            return f"{role}: no column{consequence}"
        column = describe_column(self.column_names, self.column_indexes[role])
        if self.maps_records:
            column = f"field {self.mapping.columns.get(role, 'by name')}"
        return f"{role}: {column}, such as {example}" if example else f"{role}: {column}"

    def _format_first_rating(self) -> dict[str, str]:
        """Returns the text of each role in the first rating, or nothing without a rating."""
        is_rating = self.events.value >= MIN_RATING_VALUE
        if not is_rating.any():
            return {}
        row = int(is_rating.argmax())
        event = self.events.take(slice(row, row + 1))
        time_ms = int(event.time[0])
        return {
            "user": event.users[0],
            "item": event.items[0],
            "rating": str(from_thousandths(int(event.value[0]))),
            "time": "" if time_ms == UNDATED else format_timestamp(time_ms),
        }

    def _format_summary(self) -> str:
        ratings = self.events.value[self.events.value >= MIN_RATING_VALUE]
        times = self.events.time[self.events.time != UNDATED]
        summary = format_count(len(ratings), "rating")
        if len(ratings):
            summary += f" from {from_thousandths(int(ratings.min()))}"
            summary += f" to {from_thousandths(int(ratings.max()))}"
        if len(times):
            first_date = format_timestamp(int(times.min())).partition("T")[0]
            last_date = format_timestamp(int(times.max())).partition("T")[0]
            summary += f", dated {first_date} to {last_date}"
        merge_count = int((self.events.value == MERGE).sum())
        other_counts = {
            "undated row": self.events.size - len(times) if len(times) else 0,
            "removal": self.events.size - len(ratings) - merge_count,
            "merge": merge_count,
            "item record": len(self.items),
        }
        for noun, count in other_counts.items():
            if count:
                summary += f", {format_count(count, noun)}"
        return summary
