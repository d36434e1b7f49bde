"""The protocol between shards, as a state machine without I/O."""
