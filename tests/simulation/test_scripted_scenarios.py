"""The invariants hold in the scripted scenarios."""

import pytest

from sharding.distributed.messages import (
    HistoryUpdate,
    SearchRequest,
    SearchResponse,
    SubscribeRequest,
    UsersErased,
)
from tests.simulation import merge_scenarios, scripted_scenarios


@pytest.mark.parametrize(
    "scenario",
    [
        scripted_scenarios.run_first_write_loss,
        scripted_scenarios.run_idle_shard_write_loss,
        scripted_scenarios.run_reassignment_with_stale_replica,
        scripted_scenarios.run_late_erasure_message,
        scripted_scenarios.run_forgotten_neighbour_return,
        scripted_scenarios.run_crash_between_shard_writes,
        scripted_scenarios.run_update_from_newer_owner,
        scripted_scenarios.run_search_of_fenced_shard,
        scripted_scenarios.run_read_of_lost_writes,
        scripted_scenarios.run_unrate_after_forget,
        scripted_scenarios.run_repeated_crashes_before_search,
        scripted_scenarios.run_crash_during_refresh,
        scripted_scenarios.run_gradual_switch_to_recent,
        merge_scenarios.run_repeated_forward,
        merge_scenarios.run_wait_for_chain_of_merges,
    ],
)
def test_scenario_preserves_invariants(create_cluster, scenario):
    scenario(create_cluster)


@pytest.mark.parametrize("message_type", [SearchRequest, SearchResponse, SubscribeRequest])
def test_search_completes_after_crash(create_cluster, message_type):
    scripted_scenarios.run_crash_during_search(create_cluster, message_type)


@pytest.mark.parametrize("message_type", [UsersErased, HistoryUpdate])
def test_forget_completes_after_crash(create_cluster, message_type):
    scripted_scenarios.run_crash_during_forget(create_cluster, message_type)
