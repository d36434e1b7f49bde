"""A deployment's state in Redis."""
