"""Unit tests of the worker, on the fake servers of the simulation."""
