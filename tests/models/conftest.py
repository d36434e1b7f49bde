import os
import re

import pytest

from tests.support.paths import PROJECT_ROOT

MANUAL_PATH = PROJECT_ROOT / "docs/models.md"


@pytest.fixture
def plugin_package(tmp_path, monkeypatch):
    """Install the manual's example model, `mean`, for this process and its subprocesses."""
    site_directory = tmp_path / "site"
    metadata_directory = site_directory / "mean_rating-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    example = re.search(r"```python\n(.*?)```", MANUAL_PATH.read_text("utf-8"), re.DOTALL)[1]
    (site_directory / "mean_rating.py").write_text(example)
    (metadata_directory / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: mean-rating\nVersion: 1.0\n"
    )
    (metadata_directory / "entry_points.txt").write_text(
        "[streamer.models]\nmean = mean_rating:MeanRating\nbroken = mean_rating:Missing\n"
    )
    monkeypatch.syspath_prepend(site_directory)
    monkeypatch.setenv("PYTHONPATH", str(site_directory), prepend=os.pathsep)
