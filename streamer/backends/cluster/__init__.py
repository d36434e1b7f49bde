"""The client side of a cluster."""
