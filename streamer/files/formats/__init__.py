"""File formats: from a source to raw columns."""
