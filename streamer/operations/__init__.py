"""Use cases over a `Backend`, shared by `Recommender` and the HTTP API."""
