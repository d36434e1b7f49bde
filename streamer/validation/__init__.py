"""Validation of users' ids, ratings, times, records and options."""
