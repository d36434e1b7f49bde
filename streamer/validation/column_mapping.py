"""Mapping a table's columns to roles: by alias, by default position, or by `--columns`.

A role is the meaning of a column, such as "user" or "rating". Overrides are the parsed value of
`--columns`: for a role, a column's name or 1-based position; for a format option, its value.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from streamer.errors import BadInput, BadUsage
from streamer.formatting import format_count, format_value

MAX_COLUMNS = 1000
MIN_MATRIX_COLUMNS = 8  # an unreadable table this wide is probably a user-by-item matrix
NO_COLUMN = "none"
FORMAT_OPTIONS = {
    "dates": ("dmy", "mdy", "excel", "unix", "days"),
    "decimal": ("comma", "point"),
    "quotes": ("none", "csv"),
    "ids": ("literal",),
}
_OPTION_NAME = "--columns (columns=)"
_MATRIX_HINT = ". If this is a matrix, convert it to one rating per row"


def _append_id_suffix(nouns: str) -> str:
    return " ".join(noun + "id" for noun in nouns.split())


_USER_NOUNS = "customer reviewer visitor member client account profile person reader player cust"
_ITEM_NOUNS = (
    "movie film book product article artist song track game anime business recipe joke video"
)
# The normalized column names of each role, in tiers. An earlier tier takes precedence.
COLUMN_ALIASES = {
    "user": (
        "user userid",
        f"uid {_append_id_suffix(_USER_NOUNS)}",
        f"{_USER_NOUNS} username users",
    ),
    "item": (
        "item itemid",
        f"iid isbn asin sku stockcode {_append_id_suffix(_ITEM_NOUNS)}",
        f"{_ITEM_NOUNS} parentasin isbn13 items",
    ),
    "rating": (
        "rating",
        "ratings bookrating movierating userrating starrating stars overall",
        "score reviewscore rate vote preference weight",
        "plays playcount listencount count value eventvalue",
    ),
    "time": (
        "time timestamp",
        "unixreviewtime unixtime unixtimestamp timestampms datetime eventtime ratedat ts epoch",
        "date ratingdate reviewdate reviewtime createdat tdat",
    ),
    "op": ("op",),
    "into": ("into",),
    "event": ("event eventtype", "eventname action behavior behaviour behaviortype", "type"),
    "title": ("title", "movietitle booktitle producttitle", "name productname itemname"),
    "categories": ("categories", "genres category genre", "tags"),
    "available": ("available", "isavailable instock availability"),
    "neighbour": ("neighbour neighbor neighbourid neighborid",),
    "rank": ("rank",),
    "similarity": ("similarity",),
    "coefficient": ("coefficient",),
}

# Words in the names of columns that describe a user, an item or a row: no rating or event time.
_ATTRIBUTE_TEXT = """id ids uuid key code index idx row unnamed no nr number num seq sequence offset
    partition version session position rank page price cost discount quantity qty age gender sex
    occupation zip zipcode postcode phone lat latitude lon lng longitude year month week weekday
    hour birth birthday birthdate dob release released published signup registered registration
    joined expires expiry url link image isbn ean upc sku"""
_ATTRIBUTE_WORDS = frozenset(_ATTRIBUTE_TEXT.split())
_ATTRIBUTE_PREFIXES = ("unnamed", "birth", "release", "signup", "registration", "expiry", "price")
_COMPOUND_ID = re.compile(r"(session|order|event|transaction|category|store|shop|row|imdb|tmdb)id")


class TableSchema(NamedTuple):
    """The roles of one kind of table, and how its columns are mapped to them."""

    required_roles: tuple[str, ...]
    optional_roles: tuple[str, ...]
    default_order: tuple[str, ...]  # of a table without a header
    accepts_id_column: bool = False  # a column named `id` has the first required role
    ignores_extra_columns: bool = False  # without a header, those after `default_order`
    accepts_overrides: bool = True  # its command takes --columns
    op_roles: tuple[str, ...] = ()  # read only if the table has an `op` column

    @property
    def roles(self) -> tuple[str, ...]:
        """All roles, starting with the required ones."""
        return self.required_roles + self.optional_roles + self.op_roles

    def get_alias_tier(self, role: str, name: str) -> int | None:
        """Ranks a column name as an alias of a role.

        Args:
            role: The role to match.
            name: The column name, as the source spells it.

        Returns:
            The alias's tier, where 0 takes precedence, or None if it is no alias of `role`.
        """
        normalized_name = normalize_name(name)
        if self.accepts_id_column and role == self.required_roles[0] and normalized_name == "id":
            return 1
        return _get_alias_tiers(role).get(normalized_name)

    def is_alias(self, role: str, name: str) -> bool:
        """Whether the column `name` is an alias of `role`, in any tier."""
        return self.get_alias_tier(role, name) is not None

    def is_known_name(self, name: str, overrides: Mapping[str, str]) -> bool:
        """Whether the column `name` has a role, as an alias or through `overrides`."""
        return any(
            _is_name_match(name, overrides.get(role, "")) or self.is_alias(role, name)
            for role in self.roles
        )


ITEM_DETAIL_ROLES = ("title", "categories", "available")
RATINGS_COLUMN_ORDER = ("user", "item", "rating", "time")
RATINGS_SCHEMA = TableSchema(
    required_roles=("user", "item"),
    optional_roles=("rating", "time", "op"),
    default_order=RATINGS_COLUMN_ORDER,
    op_roles=(*ITEM_DETAIL_ROLES, "into"),
)
EVENTS_SCHEMA = RATINGS_SCHEMA._replace(optional_roles=(*RATINGS_SCHEMA.optional_roles, "event"))


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Maps `User-ID`, `user_id:token` and `userId` to `userid`, and `Rating (1-5)` to `rating`."""
    return re.sub(r":\w+$|\([^()]*\)$|[\W_]", "", name.strip().casefold())


def is_standard_alias(role: str, name: str) -> bool:
    """Whether `COLUMN_ALIASES` lists the column `name` for `role`."""
    return normalize_name(name) in _get_alias_tiers(role)


def split_words(name: str) -> list[str]:
    """Returns the lower-case words of a column name in snake case, camel case or with spaces."""
    without_suffix = re.sub(r":\w+$|\([^()]*\)$", "", name)
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", without_suffix)
    return re.findall(r"[^\W\d_]+", spaced.casefold())


@lru_cache(maxsize=4096)
def is_attribute_name(name: str) -> bool:
    """Whether a column with this name is an id, a row number or an attribute such as a price."""
    words = split_words(name)
    return (
        not words
        or words[-1] in _ATTRIBUTE_WORDS
        or words[0] in ("id", "index")
        or any(word in _ATTRIBUTE_PREFIXES for word in words)
        or _COMPOUND_ID.fullmatch(words[-1]) is not None
        or any(is_standard_alias(role, name) for role in ("user", "item"))
    )


def format_columns_option(*settings: str) -> str:
    """Formats alternative settings, such as "dates=dmy", as the flag and the Python parameter."""
    flags = " or ".join(f"--columns {setting}" for setting in settings)
    values = " or ".join(f'"{setting}"' for setting in settings)
    return f"{flags} (columns={values})"


def rename_columns_option(message: str, flag: str) -> str:
    """Replaces `--columns` and its Python parameter in `message` with `flag` and its parameter."""
    parameter = flag.removeprefix("--").replace("-", "_")
    return message.replace("--columns", flag).replace("(columns=", f"({parameter}=")


def parse_column_overrides(columns: str | Mapping[str, str | int] | None) -> dict[str, str]:
    """Validates the `columns` option.

    Args:
        columns: Text such as "user=uid,item=2", or the equivalent mapping. A number is a
            1-based column position.

    Returns:
        The value of each role or format option that is set, as text.

    Raises:
        BadUsage: The text is malformed, or a key or a format option's value is unknown.
    """
    if isinstance(columns, str):
        columns = split_settings(columns, option_name=_OPTION_NAME, example="user=uid,item=2")
    overrides = {key: str(value) for key, value in (columns or {}).items()}
    for key, value in overrides.items():
        if key not in COLUMN_ALIASES and key not in FORMAT_OPTIONS:
            raise BadUsage(
                f"{_OPTION_NAME} has the unknown key {format_value(key)}. "
                "Use user, item, rating, time, event, title, categories or available."
            )
        if key in FORMAT_OPTIONS and value not in FORMAT_OPTIONS[key]:
            choices = " or ".join(FORMAT_OPTIONS[key])
            raise BadUsage(f"{_OPTION_NAME}: {key} must be {choices}, got {format_value(value)}")
    return overrides


def map_columns(
    schema: TableSchema,
    column_names: Sequence[str] | None,
    column_count: int,
    overrides: Mapping[str, str],
) -> dict[str, int]:
    """Finds the column of each role.

    Args:
        schema: The roles to find.
        column_names: The header, or None for a table without one.
        column_count: The number of columns.
        overrides: Settings that take precedence over aliases and the default order.

    Returns:
        The 0-based column index of each role that has a column.

    Raises:
        BadInput: The table is too wide, a required role has no column, or a role has two.
        BadUsage: An override names no column, or two overrides name the same one.
    """
    if column_count > MAX_COLUMNS:
        raise BadInput(
            f"{column_count:,} columns are over the limit of {MAX_COLUMNS:,}{_MATRIX_HINT}"
        )
    header = column_names or ()
    column_indexes = {
        role: _resolve_override(role, overrides[role], header, column_count)
        for role in schema.roles
        if role in overrides and (overrides[role] != NO_COLUMN or NO_COLUMN in header)
    }
    if len(set(column_indexes.values())) < len(column_indexes):
        raise BadUsage(f"{_OPTION_NAME} maps two roles to the same column")

    has_extra_columns = column_names is None and column_count > len(schema.default_order)
    if has_extra_columns and not column_indexes and not schema.ignores_extra_columns:
        matrix_hint = _MATRIX_HINT if column_count >= MIN_MATRIX_COLUMNS else ""
        hint = _format_mapping_hint(schema, schema.default_order[:3])
        raise BadInput(f"{column_count} columns and no header{matrix_hint}. {hint}")

    for role in schema.roles:
        if role in overrides or (role in schema.op_roles and "op" not in column_indexes):
            continue
        unused_indexes = [i for i in range(column_count) if i not in column_indexes.values()]
        index = _find_default_column(schema, role, column_names, unused_indexes)
        if index is not None:
            column_indexes[role] = index

    for role in schema.required_roles:
        if role not in column_indexes:
            raise BadInput(_describe_missing_role(schema, role, header, column_count))
    return column_indexes


def split_settings(text: str, *, option_name: str, example: str) -> dict[str, str]:
    """Parses comma-separated KEY=VALUE pairs. `option_name` and `example` are for errors."""
    settings: dict[str, str] = {}
    for setting in text.split(","):
        key, _, value = map(str.strip, setting.partition("="))
        if not value:
            raise BadUsage(f"{option_name} must have the form {example}, got {format_value(text)}")
        if key in settings:
            raise BadUsage(f"{option_name} sets {format_value(key)} twice")
        settings[key] = value
    return settings


def find_column(name: str, header: Sequence[str]) -> int | None:
    """Returns the index of the column with the exact or else the normalized `name`, if any."""
    if name in header:
        return header.index(name)
    return next((index for index, other in enumerate(header) if _is_name_match(other, name)), None)


def _resolve_override(role: str, override: str, header: Sequence[str], column_count: int) -> int:
    """Returns the index of a column given by exact name, position or normalized name."""
    if (index := find_column(override, header)) is not None:
        return index
    if re.fullmatch("[0-9]{1,4}", override) and 1 <= int(override) <= column_count:
        return int(override) - 1
    choices = f"a position from 1 to {column_count}"
    if header:
        choices = f"one of {format_value(', '.join(header))} or {choices}"
    raise BadUsage(f"{_OPTION_NAME}: {role} must be {choices}, got {format_value(override)}")


def _find_default_column(
    schema: TableSchema, role: str, column_names: Sequence[str] | None, unused_indexes: list[int]
) -> int | None:
    if column_names is None:
        if role not in schema.default_order:
            return None
        index = schema.default_order.index(role)
        return index if index in unused_indexes else None
    tiers = {
        index: tier
        for index in unused_indexes
        if (tier := schema.get_alias_tier(role, column_names[index])) is not None
    }
    if not tiers:
        return None
    best_tier = min(tiers.values())
    best_indexes = [index for index, tier in tiers.items() if tier == best_tier]
    if len(best_indexes) > 1:
        first, second = (format_value(column_names[index]) for index in best_indexes[:2])
        hint = _format_mapping_hint(schema, [role])
        raise BadInput(f"both {first} and {second} could be the {role} column. {hint}")
    return best_indexes[0]


def _describe_missing_role(
    schema: TableSchema, role: str, header: Sequence[str], column_count: int
) -> str:
    columns = format_value(", ".join(header)) if header else format_count(column_count, "column")
    numeric_name_count = sum(name.isdigit() for name in header)
    may_be_matrix = column_count >= MIN_MATRIX_COLUMNS or numeric_name_count > 1
    matrix_hint = _MATRIX_HINT if may_be_matrix else ""
    return f"no {role} column among {columns}{matrix_hint}. {_format_mapping_hint(schema, [role])}"


def _format_mapping_hint(schema: TableSchema, roles: Sequence[str]) -> str:
    if not schema.accepts_overrides:
        return f"Add a header such as {','.join(schema.required_roles)}"
    setting = ",".join(f"{role}=N" for role in roles)
    return f"Pass {format_columns_option(setting)}, where N is a column's name or position."


def _is_name_match(name: str, override: str) -> bool:
    if not override or override.isdigit():
        return False
    return normalize_name(name) == normalize_name(override)


@lru_cache
def _get_alias_tiers(role: str) -> dict[str, int]:
    tiers = COLUMN_ALIASES.get(role, (role,))
    return {alias: tier for tier, aliases in enumerate(tiers) for alias in aliases.split()}
