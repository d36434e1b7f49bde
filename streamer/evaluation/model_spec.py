"""Parsing of the models and settings that an evaluation compares."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

from sharding.domain.settings import Settings
from streamer.models import registry
from streamer.models.protocol import Options
from streamer.validation.options import apply_overrides, parse_groups_option, validate_choice

NEIGHBOURS_OPTIONS = ("groups", "similarity", "min_rating")

OneOrMoreStrings = Iterable[str] | str | None


class ModelSpec(NamedTuple):
    """One row of a comparison: a model, or the neighbours with some settings."""

    label: str
    kind: str
    options: Options | None  # None for the neighbours
    setting_overrides: dict[str, Any]  # empty for any other model

    def apply_settings(self, settings: Settings) -> Settings:
        """Return `settings` with the overrides, or raise `BadUsage` if one is invalid."""
        return apply_overrides(settings, **self.setting_overrides)


def parse_model_spec(text: str) -> ModelSpec:
    """Parse a kind followed by its options, such as "item similarity=tanimoto keep=50".

    Raises:
        BadUsage: The kind or an option is invalid.
    """
    kind, *tokens = str(text).split() or [""]
    validate_choice(kind, "model", ["neighbours", *registry.list_model_kinds()])
    label = " ".join([kind, *tokens])
    option_values = registry.parse_model_options(tokens)
    if kind != "neighbours":
        options = registry.validate_model_options(kind, option_values)
        return ModelSpec(label=label, kind=kind, options=options, setting_overrides={})
    for name in option_values:
        validate_choice(name, "an option of neighbours", NEIGHBOURS_OPTIONS)
    spec = ModelSpec(label=label, kind=kind, options=None, setting_overrides=option_values)
    spec.apply_settings(Settings())  # validates the values before any ratings are read
    return spec


def build_model_specs(
    *, models: OneOrMoreStrings, groups: OneOrMoreStrings, similarities: OneOrMoreStrings
) -> list[ModelSpec]:
    """List the requested rows of a comparison.

    Args:
        models: Texts for `parse_model_spec`.
        groups: Values of the neighbours' `groups` setting.
        similarities: Values of the neighbours' `similarity` setting.

    Returns:
        Every combination of `groups` and `similarities`, then `models`, without duplicates.

    Raises:
        BadUsage: A value is invalid.
    """
    group_tokens = [f"groups={parse_groups_option(text)}" for text in _convert_to_list(groups)]
    similarity_tokens = [f"similarity={text}" for text in _convert_to_list(similarities)]
    texts = []
    if group_tokens or similarity_tokens:
        grid = product(["neighbours"], group_tokens or [""], similarity_tokens or [""])
        texts = [" ".join(tokens) for tokens in grid]
    texts += _convert_to_list(models)
    specs_by_label = {spec.label: spec for spec in map(parse_model_spec, texts)}
    return list(specs_by_label.values())


def group_by_settings(
    specs: Iterable[ModelSpec], settings: Settings
) -> list[tuple[Settings, list[ModelSpec]]]:
    """Group the specs that can share a deployment, by `settings` with their overrides."""
    groups = defaultdict[str, list[ModelSpec]](list)
    for spec in specs:
        groups[repr(spec.apply_settings(settings))].append(spec)  # `Settings` is not hashable
    return [(group[0].apply_settings(settings), group) for group in groups.values()]


def _convert_to_list(values: OneOrMoreStrings) -> list[str]:
    return [values] if isinstance(values, str) else list(values or ())
