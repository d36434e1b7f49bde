"""The names of a shard's keys and hash fields in Redis. They are part of the stored format.

A shard's key is `NAME:GENERATION:{SHARD}:SUFFIX`. The public keys, which clients read without
knowing the generation, are `NAME:{SHARD}:SUFFIX`. The hash tag `{SHARD}` keeps all keys of a shard
in one slot of a Redis Cluster.
"""

from typing import Final

# Key suffixes of every shard
STATE: Final = "state"  # hash of TOKEN_FIELD, CHECKPOINT_FIELD and ITEM_COUNTS_FIELD
HISTORY_PREFIX: Final = "h:"  # followed by a history key; one string per user
SUBSCRIBERS: Final = "subscribers"  # hash by history key
NEIGHBOURS: Final = "neighbours"  # hash by user id
MERGE_LINKS: Final = "merges"  # hash by user id
EVENT_PROVENANCE: Final = "provenance"  # hash
WORKER: Final = "worker"  # expiring string: the name of the shard's worker
STAGED: Final = "staged"  # exists until the lists that a load staged are public
LISTS: Final = "lists"  # public hash by user id
POPULAR: Final = "popular"  # public string, in POPULAR_SHARD only

# Key suffixes of the catalogue's shard
ITEMS: Final = "items"  # hash by item id, and CATALOGUE_VERSION_FIELD
ITEM_PROVENANCE: Final = "item-provenance"  # hash by item id
MODELS: Final = "models"  # hash of revisions by model name
MODEL_PREFIX: Final = "model:"  # followed by a model name; a list of chunks

# Hash fields
TOKEN_FIELD: Final = "token"  # also named in the Lua scripts
CHECKPOINT_FIELD: Final = "progress"
ITEM_COUNTS_FIELD: Final = "tally"
CATALOGUE_VERSION_FIELD: Final = ""  # in the items' hash, so that one command reads both

POPULAR_SHARD: Final = 0
LOADING_SUFFIX: Final = " (loading)"  # follows the value of WORKER until the shard is loaded


def get_shard_key(name: str, generation: str, shard: int, suffix: str) -> str:
    """Return the key of a shard of a deployment's generation."""
    return f"{name}:{generation}:{{{shard}}}:{suffix}"
