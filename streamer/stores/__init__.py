"""The implementations of `Store`: in memory, in a SQLite file and in Redis."""
