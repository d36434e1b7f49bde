"""The simulation can fail: it detects each mutation that breaks a rule of the protocol."""

import pytest

from tests.simulation import merge_scenarios, mutations, scripted_scenarios
from tests.simulation.random_scenario import run_scenario
from tests.simulation.site_scenario import SiteScenario


@pytest.mark.parametrize(
    "apply_mutation",
    [
        mutations.accept_duplicate_events,
        mutations.skip_send_confirmation,
        mutations.omit_outbox_from_write,
        mutations.commit_offset_separately,
        mutations.skip_write_fencing,
        mutations.trust_stored_lists,
        mutations.ignore_version_gaps,
        mutations.store_only_recipient_lists,
        mutations.wait_one_round,
        mutations.ignore_erasure_barrier,
        mutations.discard_provenance_on_reload,
        mutations.skip_undated_write_tracking,
        mutations.apply_item_changes_in_arrival_order,
        mutations.skip_broadcast,
        mutations.ignore_new_remote_users,
    ],
)
def test_random_scenarios_detect_mutation(apply_mutation, monkeypatch):
    apply_mutation(monkeypatch)
    with pytest.raises(AssertionError):
        list(map(run_scenario, range(300)))


def test_site_scenarios_detect_an_ignored_late_join(monkeypatch):
    mutations.ignore_late_join(monkeypatch)
    with pytest.raises(AssertionError):
        [run_scenario(seed, SiteScenario) for seed in range(300)]


@pytest.mark.parametrize(
    ("apply_mutation", "run_script"),
    [
        (mutations.skip_idle_token_check, scripted_scenarios.run_idle_shard_write_loss),
        (mutations.check_token_after_read, scripted_scenarios.run_read_of_lost_writes),
        (mutations.accept_repeated_forwards, merge_scenarios.run_repeated_forward),
        (mutations.skip_forward_rounds, merge_scenarios.run_wait_for_chain_of_merges),
        (mutations.keep_token_constant, scripted_scenarios.run_first_write_loss),
        (mutations.trust_stored_lists, scripted_scenarios.run_reassignment_with_stale_replica),
        (mutations.omit_local_messages, scripted_scenarios.run_crash_between_shard_writes),
        (mutations.unsubscribe_on_forget, scripted_scenarios.run_forgotten_neighbour_return),
        (mutations.unsubscribe_with_last_fan, scripted_scenarios.run_late_erasure_message),
        (
            mutations.skip_subscriptions_after_switch,
            scripted_scenarios.run_gradual_switch_to_recent,
        ),
    ],
)
def test_scripted_scenario_detects_mutation(
    apply_mutation, run_script, create_cluster, monkeypatch
):
    apply_mutation(monkeypatch)
    with pytest.raises(AssertionError, match=r"the (history|list) of"):
        run_script(create_cluster)
