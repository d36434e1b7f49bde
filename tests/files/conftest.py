import pandas as pd
import polars as pl
import pytest


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes to a temporary file, and returns its path."""

    def write_content(content, name="input"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture(params=["csv", "jsonl", "parquet", "dict", "records", "pandas", "polars"])
def make_source(request, write_file, tmp_path):
    """A function that converts a dict of columns to each type of source."""

    def convert_columns(columns):
        frame = pl.DataFrame(columns, infer_schema_length=None)
        if request.param == "parquet":
            frame.write_parquet(tmp_path / "table")
            return tmp_path / "table"
        return {
            "csv": lambda: write_file(frame.write_csv()),
            "jsonl": lambda: write_file(frame.write_ndjson()),
            "dict": lambda: columns,
            "records": frame.to_dicts,
            "pandas": lambda: pd.DataFrame(columns),
            "polars": lambda: frame,
        }[request.param]()

    return convert_columns
