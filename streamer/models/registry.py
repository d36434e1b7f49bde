"""Look-up of model classes by kind, and validation of their options."""

import re
from collections.abc import Iterable, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import msgspec
import numpy as np

from streamer.errors import BadUsage, StreamerError, translate_to_usage_error
from streamer.formatting import escape_control_characters
from streamer.models.defaults import LIVE_MODELS
from streamer.models.protocol import Model, Options
from streamer.validation.options import validate_choice
from streamer.validation.scalars import parse_rating

ENTRY_POINT_GROUP = "streamer.models"
BUILT_IN_MODELS = {
    "item": "streamer.models.algorithms.item_knn:ItemModel",
    "popular": "streamer.models.algorithms.popular:PopularModel",
    "content": "streamer.models.algorithms.content:ContentModel",
    "rules": "streamer.models.algorithms.association_rules:RulesModel",
}
_FIELD_ERROR_PATTERN = re.compile(r"(?P<reason>.*) - at `\$\.(?P<field>\w+)`")


def list_model_kinds() -> list[str]:
    """Return the built-in kinds, followed by those of installed packages."""
    plugin_kinds = sorted(entry_points(group=ENTRY_POINT_GROUP).names)
    return list(dict.fromkeys([*BUILT_IN_MODELS, *LIVE_MODELS, *plugin_kinds]))


def get_model_class(kind: str) -> type[Model]:
    """Import the class that implements the model `kind`, which is not one of `LIVE_MODELS`.

    Raises:
        BadUsage: `kind` is neither built in nor installed.
        StreamerError: The entry point cannot be imported, or is not a subclass of `Model`.
    """
    if kind in BUILT_IN_MODELS:
        entry_point = EntryPoint(name=kind, value=BUILT_IN_MODELS[kind], group=ENTRY_POINT_GROUP)
    else:
        validate_choice(kind, "model", list_model_kinds())
        entry_point = entry_points(group=ENTRY_POINT_GROUP)[kind]
    try:
        model_class = entry_point.load()
    except (ImportError, AttributeError) as error:
        raise StreamerError(
            f"the model {kind} ({entry_point.value}) cannot be loaded: {error}"
        ) from None
    if not (isinstance(model_class, type) and issubclass(model_class, Model)):
        raise StreamerError(
            f"{entry_point.value} must be a subclass of streamer.models.protocol.Model"
        )
    return model_class


def validate_model_options(kind: str, option_values: Mapping[str, Any]) -> Options:
    """Convert raw option values to the options type of a model.

    Args:
        kind: The model's kind, such as "item".
        option_values: Values by option name. Strings are converted to numbers and booleans where
            required, and None selects the default.

    Returns:
        An instance of the model's `options_type`.

    Raises:
        BadUsage: The kind or an option name is unknown, or a value is invalid.
    """
    overrides = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in option_values.items()
        if value is not None
    }
    if kind in LIVE_MODELS:
        if overrides:
            option_names = ", ".join(map(_format_option_name, overrides))
            raise BadUsage(f"the model {kind} has no options. Remove {option_names}.")
        return Options()
    options_type = get_model_class(kind).options_type
    for name in overrides:
        if name not in options_type.__struct_fields__:
            valid_options = ", ".join(map(_format_option_name, options_type.__struct_fields__))
            raise BadUsage(
                f"the model {kind} has no option {_format_option_name(name)}. "
                f"Valid options: {valid_options}."
            )
    try:
        options = msgspec.convert(overrides, options_type, strict=False)
    except msgspec.ValidationError as error:
        raise BadUsage(_format_validation_error(error)) from None
    if options.min_rating is not None:
        with translate_to_usage_error(f"{_format_option_name('min_rating')}: "):
            parse_rating(options.min_rating)
    return options


def parse_model_options(tokens: Iterable[str]) -> dict[str, str]:
    """Parse tokens such as keep=50 or --keep=50. A token without a value means "true"."""
    option_values = {}
    for token in tokens:
        name, separator, value = token.removeprefix("--").partition("=")
        option_values[name.replace("-", "_")] = value if separator else "true"
    return option_values


def format_changed_options(options: Options) -> list[str]:
    """Return the name and value of each option that differs from its default."""
    return [
        f"{_format_option_name(field.name)} {getattr(options, field.name)}"
        for field in msgspec.structs.fields(options)
        if getattr(options, field.name) != field.default
    ]


def _format_option_name(name: str) -> str:
    """Return the flag and the Python parameter, such as "--min-count (min_count=)"."""
    parameter = escape_control_characters(name)
    return f"--{parameter.replace('_', '-')} ({parameter}=)"


def _format_validation_error(error: msgspec.ValidationError) -> str:
    """Replace the JSON path in a msgspec message with the option's name."""
    message = str(error)
    if match := _FIELD_ERROR_PATTERN.fullmatch(message):
        message = f"{_format_option_name(match['field'])}: {match['reason']}"
    return escape_control_characters(message.replace("`", ""))
