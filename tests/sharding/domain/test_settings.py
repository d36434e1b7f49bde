"""Neighbour groups and settings revisions."""

from sharding.domain.settings import (
    NeighbourGroup,
    Settings,
    get_coefficients,
    get_latest_settings,
    parse_groups,
)


def test_parse_groups_returns_sizes_and_coefficients():
    assert parse_groups("20x3,80x1") == (
        NeighbourGroup(size=20, coefficient=3),
        NeighbourGroup(size=80, coefficient=1),
    )


def test_coefficients_are_listed_by_rank():
    assert get_coefficients("2x5,1x3,3x1") == (5, 5, 3, 1, 1, 1)


def test_latest_settings_have_highest_revision():
    latest = Settings(similarity="jaccard", revision=2)
    assert get_latest_settings([Settings(revision=1), latest, Settings()]) == latest
