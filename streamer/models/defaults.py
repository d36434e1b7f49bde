"""Default options of the built-in models and of their evaluation.

This module imports nothing, so that `--help` can show the values without loading NumPy.
"""

LIVE_MODELS = ("sequence", "trending")  # they have no class, no options and no stored state

DEFAULT_ITEM_SIMILARITY = "cosine"
DEFAULT_SCORING = "sum"
DEFAULT_KEEP = 100  # similar items kept for each item
DEFAULT_SEED = 0

DEFAULT_MIN_SUPPORT = 0.01  # applies if neither min_support nor min_count is set
DEFAULT_MAX_LENGTH = 2  # applies together with DEFAULT_MIN_SUPPORT
DEFAULT_MIN_CONFIDENCE = 0.1

DEFAULT_HOLDOUT = 0.2  # the fraction of the ratings that an evaluation holds out
