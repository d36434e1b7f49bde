"""Runs the real cluster code on fake clients under a seeded scheduler. See docs/internals.md."""
