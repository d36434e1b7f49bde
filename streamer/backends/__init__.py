"""The implementations of `Backend`: in memory, on a SQLite file and in a cluster."""
