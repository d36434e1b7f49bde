"""The state and algorithms of a shard. This package does no I/O and does not import `streamer`."""
