"""Compiled data structures: ratings, the neighbour graph and the top-k lists."""
