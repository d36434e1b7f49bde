"""Loads the compiled kernels at start-up, so that the first event or query does not wait."""

from sharding.distributed.state_machine import ShardStateMachine
from sharding.domain.catalogue import Item
from sharding.domain.constants import END_OF_TIME
from sharding.domain.events import Events
from sharding.domain.query import Query
from sharding.domain.settings import DEFAULT_SETTINGS, FIXED_SETTINGS, Settings
from sharding.domain.storage import ShardCheckpoint
from sharding.engine.fallback import encode_popular_list
from sharding.engine.queries import execute_query
from sharding.engine.sequence import SequenceScorer
from streamer.stores.memory import MemoryStore

_USERS = ["a", "a", "b", "b", "b"]
_ITEMS = ["x", "y", "x", "y", "z"]
_RATINGS = [1000] * len(_USERS)  # in thousandths


def warm_up_kernels() -> None:
    """Load the kernels of both kinds of neighbour list, since a refresh can switch between them."""
    _run_workload(DEFAULT_SETTINGS)
    _run_workload(FIXED_SETTINGS)


def _run_workload(settings: Settings) -> None:
    """Run ratings, a neighbour search, an item change and queries on a small in-memory shard."""
    store = MemoryStore(settings)
    state_machine = ShardStateMachine(store, {0: ShardCheckpoint(store.settings)}, "")
    # The first batch creates the users and their lists. The second updates them.
    for times in ([1, 2, 3, 4, 5], [6, 7, 8, 9, 10]):
        state_machine.process_events(Events.from_columns(_USERS, _ITEMS, _RATINGS, times))
        state_machine.apply_item_changes([Item("x", "X")])
        store.write_batch(0, state_machine.drain_writes()[0])
    execute_query(state_machine.engine, Query("a", at=7, explain=True))
    execute_query(state_machine.engine, Query("", session=("x",)))
    encode_popular_list(state_machine.engine)
    SequenceScorer(state_machine.engine, END_OF_TIME).score_user(0)
