"""The history format, compared with an encoder that uses `int.to_bytes`."""

from random import Random

import numpy as np
import pytest

from sharding.domain.constants import END_OF_TIME, FORGET, MIN_RATING_VALUE, UNDATED, UNRATE
from sharding.kernels import history_codec
from sharding.kernels.id_table import IdVocabulary
from tests.support.kernel_inputs import build_codes, build_events

ITEM_IDS = ["", "x", "é語", "long-item-id"]
# 10 is encoded as a newline byte, which must not terminate an event.
VALUES = [0, 10, -1, 4500, MIN_RATING_VALUE, UNRATE]
TIMES = [0, 10, -1, 1_700_000_000_000, UNDATED, END_OF_TIME - 1]


def encode_history(events):
    """Encode (item id, value, time) tuples."""
    return b"".join(
        time.to_bytes(6, "little", signed=True)
        + value.to_bytes(4, "little", signed=True)
        + f"{item_id}\n".encode()
        for item_id, value, time in events
    )


def generate_event(random):
    if random.random() < 0.1:
        return "", FORGET, random.choice(TIMES)
    return random.choice(ITEM_IDS[1:]), random.choice(VALUES), random.choice(TIMES)


@pytest.mark.parametrize("event_count", [0, 1, 200])
def test_encode_histories_groups_by_user_and_restarts_at_forget(event_count):
    random = Random(event_count)
    vocabulary = IdVocabulary()
    vocabulary.intern_ids(ITEM_IDS)
    events = []
    events_by_user = {}
    for _ in range(event_count):
        user = random.randrange(30)
        item_id, value, time = generate_event(random)
        events.append((user, ITEM_IDS.index(item_id), value, time))
        if value == FORGET:
            events_by_user[user] = []
        events_by_user.setdefault(user, []).append((item_id, value, time))

    deltas = history_codec.encode_histories(build_events(events), vocabulary)

    users = sorted(events_by_user)
    forgotten_users = {user for user, _, value, _ in events if value == FORGET}
    assert deltas.users.tolist() == users
    assert deltas.data == [encode_history(events_by_user[user]) for user in users]
    assert deltas.event_counts.tolist() == [len(events_by_user[user]) for user in users]
    assert deltas.is_replacement.tolist() == [user in forgotten_users for user in users]


def test_decode_histories_restores_events_and_interns_items():
    random = Random(0)
    histories = {7: [], 3: [generate_event(random) for _ in range(50)], 5: [("x", 1, 2)], 0: []}
    vocabulary = IdVocabulary()

    batch, event_counts = history_codec.decode_histories(
        build_codes(histories), list(map(encode_history, histories.values())), vocabulary
    )

    actual = zip(batch.user, vocabulary.get_ids(batch.item), batch.value, batch.time, strict=True)
    assert list(actual) == [(user, *event) for user in histories for event in histories[user]]
    assert event_counts.tolist() == [0, 50, 1, 0]


def test_erasure_time_and_tombstone_come_from_leading_forget():
    tombstone = encode_history([("", FORGET, 42)])
    rating = encode_history([("x", 1000, 50)])
    histories = [b"", tombstone + rating, rating, tombstone, b""]
    decoded = history_codec.decode_histories(build_codes(range(5)), histories, IdVocabulary())
    assert history_codec.get_erasure_times(*decoded).tolist() == [UNDATED, 42, UNDATED, 42, UNDATED]
    assert list(map(history_codec.get_tombstone, histories)) == [
        b"",
        tombstone,
        b"",
        tombstone,
        b"",
    ]


@pytest.mark.parametrize("event_count", [0, 1, 500])
def test_argsort_by_user_is_stable(event_count):
    users = np.random.default_rng(0).integers(20, size=event_count, dtype=np.int32)
    expected = np.argsort(users, kind="stable")
    assert history_codec.argsort_by_user(users).tolist() == expected.tolist()
