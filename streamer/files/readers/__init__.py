"""Readers: from raw columns to validated data."""
