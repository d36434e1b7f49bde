"""Trained recommendation models: the plug-in protocol, training, caching and inference."""
