"""The shards of one process: their state, event processing and queries."""
