"""Single-record Kafka operations through a plain client."""

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition


def create_topic(address, topic):
    """Create `topic` with one partition and one replica."""
    with KafkaAdminClient(bootstrap_servers=address) as admin:
        options = {"num_partitions": 1, "replication_factor": 1}
        admin.create_topics({topic: options}, wait_for_metadata=True)


def send_value(address, topic, value, **options):
    """Send one record and wait for its acknowledgement. `options` go to `KafkaProducer`."""
    with KafkaProducer(bootstrap_servers=address, **options) as producer:
        producer.send(topic, value).get(30)


def read_first_value(address, topic, **options):
    """Return the first value in partition 0. `options` go to `KafkaConsumer`."""
    options |= {"auto_offset_reset": "earliest", "consumer_timeout_ms": 30_000}
    with KafkaConsumer(bootstrap_servers=address, **options) as consumer:
        consumer.assign([TopicPartition(topic, 0)])
        return next(consumer).value
