"""Access to the data that released versions wrote. See tests/formats/README.md."""

from pathlib import Path

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
FIXTURE_DIRECTORY = FORMATS_DIRECTORY / "1"


def read_fixture(name):
    """Return the bytes of a fixture of format 1."""
    return (FIXTURE_DIRECTORY / name).read_bytes()
