"""The transactional outbox: messages are stored with a shard's checkpoint before they are sent."""

from collections.abc import Iterable, Mapping

from sharding.distributed import messages
from sharding.distributed.messages import Message, SearchRequest
from sharding.domain.storage import OutboxMessage, ShardCheckpoint


class Outbox:
    """Appends encoded messages to the checkpoints of a worker's shards.

    It takes over the messages that the previous owner left unsent. Search requests are dropped,
    since their state was in that owner's memory. Local messages become ordinary ones, since their
    recipients may now belong to another worker.

    Args:
        checkpoints: The checkpoint of each assigned shard. They are updated in place.

    Raises:
        UnsupportedMessageVersionError: A later release wrote one of the unsent messages.
    """

    def __init__(self, checkpoints: Mapping[int, ShardCheckpoint]) -> None:
        self._checkpoints = checkpoints
        for checkpoint in checkpoints.values():
            checkpoint.outbox = [
                OutboxMessage(unsent.shards, unsent.payload)
                for unsent in checkpoint.outbox
                if not isinstance(messages.decode_message(unsent.payload), SearchRequest)
            ]

    def add_message(
        self, shard: int, message: Message, recipients: list[int], *, is_local: bool = False
    ) -> None:
        """Queue a message, unless it has no rows or no recipients.

        Args:
            shard: The assigned shard that sends it.
            message: The message. It is split if it exceeds the record size limit.
            recipients: The shards whose inboxes receive it.
            is_local: See `OutboxMessage`.
        """
        if recipients and len(message):
            self._checkpoints[shard].outbox.extend(
                OutboxMessage(recipients, payload, is_local)
                for payload in messages.encode_message(message)
            )

    def add_notification(self, shard: int, update: Message, recipients: Iterable[int]) -> None:
        """Queue an update that the assigned shards already have, since they share an engine.

        Args:
            shard: The assigned shard that sends it. It is never a recipient.
            update: The message.
            recipients: The shards to notify. Assigned ones get a local message.
        """
        other_shards = [recipient for recipient in recipients if recipient != shard]
        local_shards = [other for other in other_shards if other in self._checkpoints]
        remote_shards = [other for other in other_shards if other not in self._checkpoints]
        self.add_message(shard, update, local_shards, is_local=True)
        self.add_message(shard, update, remote_shards)
