"""Offline evaluation of models on held-out ratings."""
