"""Data types and pure rules. Nothing here imports numba."""
