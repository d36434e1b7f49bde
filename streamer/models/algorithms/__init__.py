"""The built-in recommendation algorithms."""
