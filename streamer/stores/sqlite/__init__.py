"""A deployment's state in one SQLite file."""
