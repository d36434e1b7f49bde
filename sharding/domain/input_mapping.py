"""The stored description of a site's own records."""

from msgspec import Struct, field


class InputMapping(Struct, frozen=True, omit_defaults=True):
    """How a deployment reads records that are not in the native format.

    Attributes:
        columns: A field expression or a column position by role, and the format options.
        weights: The rating of each event type in thousandths, or None for the record's own. If
            there are any, records of other types are ignored.
        preset: The name of the record format, or "".
        is_implicit: Whether the deployment has no rating column, so that a missing rating is 1.
        time_offsets: By event type, the milliseconds to add to the time of its dated events.
    """

    columns: dict[str, str] = field(name="columns", default_factory=dict)
    weights: dict[str, int | None] = field(name="weights", default_factory=dict)
    preset: str = field(name="preset", default="")
    is_implicit: bool = field(name="is_implicit", default=False)
    time_offsets: dict[str, int] = field(name="time_offsets", default_factory=dict)

    @property
    def is_native(self) -> bool:
        """Whether every record is read under the native field names and their aliases."""
        return not (self.columns or self.weights or self.preset)


NATIVE_MAPPING = InputMapping()
