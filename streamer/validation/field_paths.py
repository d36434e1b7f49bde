"""Field expressions of a mapping: `a.b` is nested, `a[].b` is each element's, `a|b` is either."""

import re
from collections.abc import Mapping
from typing import Any

from streamer.errors import BadUsage
from streamer.formatting import format_value

_ARRAY_SUFFIX = "[]"
_STEP_PATTERN = re.compile(r"[^.\[\]]+(\[\])?")


class Elements(list[Any]):
    """The values that a path with `[]` selects: one for each array element, or None."""


class FieldPath:
    """One alternative of a field expression.

    A top-level field whose name is the whole path takes precedence, as in a flattened export.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        head, has_array, tail = text.partition(_ARRAY_SUFFIX)
        self._keys = head.split(".")
        self._has_array = bool(has_array)
        self._element_path = FieldPath(tail.removeprefix(".")) if tail else None
        self.root = self._keys[0]

    def read_value(self, record: Mapping[str, Any]) -> Any:
        """Return the selected value, which is `Elements` for an array, or None if it is absent."""
        if self.text in record:
            return record[self.text]
        value: Any = record
        for key in self._keys:
            if type(value) is not dict and not isinstance(value, Mapping):
                return None
            if (value := value.get(key)) is None:
                return None
        return self._read_elements(value) if self._has_array else value

    def read_column(self, records: list[dict[str, Any]]) -> list[Any]:
        """Return `read_value` of each record. Nested objects must be dicts, as decoders return."""
        if self._has_array:
            return list(map(self.read_value, records))
        values: list[Any] = records
        for key in self._keys:
            values = [value.get(key) if type(value) is dict else None for value in values]
        if len(self._keys) == 1:
            return values
        return [record.get(self.text, value) for record, value in zip(records, values, strict=True)]

    def _read_elements(self, array: Any) -> Elements | None:
        if hasattr(array, "tolist"):  # pandas stores a list as a NumPy array
            array = array.tolist()
        if not isinstance(array, list | tuple):
            return None
        elements = Elements()
        for value in array:
            if self._element_path:
                value = self._element_path.read_value(value) if isinstance(value, Mapping) else None
            elements += value if type(value) is Elements else [value]
        return elements or None


def split_alternatives(expression: str) -> list[str]:
    """Return the paths of a field expression, in order of precedence."""
    return [path.strip() for path in expression.split("|")]


def is_plain_name(expression: str) -> bool:
    """Return whether a field expression can only name one top-level field."""
    return not re.search(r"[.|]|\[\]", expression)


def check_expression(role: str, expression: str) -> None:
    """Raise `BadUsage` if a field expression has an empty alternative or a misplaced `[]`."""
    for path in split_alternatives(expression):
        has_valid_steps = all(map(_STEP_PATTERN.fullmatch, path.split(".")))
        if not path or (_ARRAY_SUFFIX in path and not has_valid_steps):
            raise BadUsage(
                f"--columns (columns=): {role} must be a field such as sku, properties.sku, "
                f"products[].sku or sku|id, got {format_value(expression)}"
            )


def read_first_value(paths: list[FieldPath], record: Mapping[str, Any]) -> Any:
    """Return the first value that is neither absent, null nor an empty string, or else None."""
    for path in paths:
        value = path.read_value(record)
        if value is not None and (type(value) is not str or value):
            return value
    return None


def read_first_values(paths: list[FieldPath], records: list[dict[str, Any]]) -> list[Any]:
    """Return `read_first_value` of each record."""
    if not paths:
        return [None] * len(records)
    values = paths[0].read_column(records)
    if None in values or "" in values:
        for index, value in enumerate(values):
            if value is None or value == "":
                values[index] = read_first_value(paths, records[index])
    return values
