"""Queueing of messages in the shards' checkpoints."""

import pytest

from sharding.distributed.messages import SearchRequest, UsersErased, encode_message
from sharding.distributed.outbox import Outbox
from sharding.domain.settings import Settings
from sharding.domain.storage import OutboxMessage, ShardCheckpoint

MESSAGE = UsersErased(["a"])
(PAYLOAD,) = encode_message(MESSAGE)


@pytest.fixture
def checkpoints():
    return {shard: ShardCheckpoint(Settings(shards=4)) for shard in (0, 1)}


def test_add_message_appends_to_sender_checkpoint(checkpoints):
    Outbox(checkpoints).add_message(1, MESSAGE, [0, 3])
    assert checkpoints[0].outbox == []
    assert checkpoints[1].outbox == [OutboxMessage([0, 3], PAYLOAD)]


@pytest.mark.parametrize(("message", "recipients"), [(MESSAGE, []), (UsersErased([]), [2])])
def test_add_message_skips_empty_rows_or_recipients(checkpoints, message, recipients):
    Outbox(checkpoints).add_message(0, message, recipients)
    assert checkpoints[0].outbox == []


def test_add_notification_is_local_for_assigned_shards(checkpoints):
    Outbox(checkpoints).add_notification(0, MESSAGE, range(4))
    assert checkpoints[0].outbox == [
        OutboxMessage([1], PAYLOAD, is_local=True),
        OutboxMessage([2, 3], PAYLOAD),
    ]


def test_takeover_drops_search_requests_and_clears_local_flags(checkpoints):
    (request,) = encode_message(SearchRequest("nonce.1", 0, Settings(), ["a"]))
    checkpoints[0].outbox = [
        OutboxMessage([2], request),
        OutboxMessage([1], PAYLOAD, is_local=True),
    ]
    Outbox(checkpoints)
    assert checkpoints[0].outbox == [OutboxMessage([1], PAYLOAD)]
