"""The worker process, which routes input and owns shards."""
