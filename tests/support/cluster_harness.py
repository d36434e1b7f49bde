"""A deployment on real servers, with its worker processes and a plain Kafka client."""

import json
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import cached_property

import psutil
from kafka import KafkaAdminClient, KafkaProducer

from streamer import Recommender
from streamer.stores.redis.layout import LOADING_SUFFIX
from tests.support.polling import wait_until


def get_record_key(record):
    """Return the Kafka key of `record`: its user, or its item for an item change."""
    return record.get("user") or record["item"]


def parse_worker_pid(worker_name):
    """Return the process id in a worker name of the form `host:pid`."""
    return int(worker_name.rpartition(":")[2])


class ClusterHarness(ExitStack):
    """One deployment. Exiting the context stops its workers and closes its clients.

    Args:
        store: The Redis URL.
        kafka: The bootstrap address.
        name: The deployment's name, or None for a random one.
        directory: Receives the workers' log and the Kafka properties file.
    """

    def __init__(self, store, kafka, name, directory):
        super().__init__()
        self.name = name or f"t{secrets.token_hex(4)}"
        self.connection = {"store": store, "kafka": kafka, "name": self.name}
        self.topic = f"{self.name}.ratings"
        self.log_path = directory / f"{self.name}.log"
        self.supervisors = []
        self.callback(self.stop_workers)

    @property
    def arguments(self):
        """The command-line flags that select this deployment."""
        return [f"--{name.replace('_', '-')}={value}" for name, value in self.connection.items()]

    @cached_property
    def admin(self):
        """A Kafka admin client, created on first use."""
        return self.enter_context(KafkaAdminClient(bootstrap_servers=self.connection["kafka"]))

    def list_inbox_topics(self):
        """Return the names of the inbox topics of all generations."""
        return [name for name in self.admin.list_topics() if name.startswith(f"{self.name}.inbox.")]

    def get_consumer_group(self):
        """Return the name of the workers' consumer group."""
        return self.list_inbox_topics()[0].replace(".inbox.", ".workers.")

    def configure_kafka(self, **settings):
        """Pass `settings` to every later client through --kafka-config."""
        path = self.log_path.with_suffix(".properties")
        self.connection["kafka_config"] = path
        path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))

    def get_lag(self):
        """Return the number of unprocessed records over all shards."""
        return sum(shard.lag for shard in self.recommender.status().shards)

    def get_worker_processes(self):
        """Return the child processes of the running supervisors."""
        running_supervisors = [
            psutil.Process(process.pid) for process in self.supervisors if process.poll() is None
        ]
        return [child for supervisor in running_supervisors for child in supervisor.children()]

    def wait_for_log(self, text, min_count=1):
        """Wait until the workers' log contains `text` at least `min_count` times."""
        wait_until(lambda: self.log_path.read_text().count(text) >= min_count)

    def load(self, ratings=None, **options):
        """Call `Recommender.load` on this deployment, and keep the result as `recommender`."""
        recommender = Recommender.load(ratings, **self.connection, **options)
        self.recommender = self.enter_context(recommender)
        return recommender

    def start_workers(self, count=1, *arguments, expected_worker_count=None):
        """Run `streamer worker -n count` with `arguments`, and return the supervisor process.

        Waits until `expected_worker_count` workers (default: `count`) share all the shards.
        A value of 0 skips the wait.
        """
        command = [sys.executable, "-m", "streamer", "worker", f"-n{count}", *arguments]
        with self.log_path.open("a") as log:
            supervisor = subprocess.Popen([*command, *self.arguments], stderr=log)
        self.supervisors.append(supervisor)
        if expected_worker_count != 0:
            self.wait_for_workers(expected_worker_count or count)
        return supervisor

    def wait_for_workers(self, count, excluded_pids=()):
        """Wait for `count` loaded workers, none in `excluded_pids`. Return the pids by shard."""

        def get_assigned_pids():
            workers = [shard.worker for shard in self.recommender.status().shards]
            if any(not worker or worker.endswith(LOADING_SUFFIX) for worker in workers):
                return None
            pids = [parse_worker_pid(worker) for worker in workers]
            if len(set(pids)) == count and set(pids).isdisjoint(excluded_pids):
                return pids
            return None

        return wait_until(get_assigned_pids, 180)

    def wait_for_unassigned_shards(self):
        """Wait until no shard reports a worker."""
        wait_until(lambda: not any(shard.worker for shard in self.recommender.status().shards))

    def stop_workers(self):
        """Resume any suspended workers, terminate the supervisors and wait for them."""
        supervisors = self.supervisors
        self.supervisors = []
        for supervisor in supervisors:
            if supervisor.poll() is not None:
                continue
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(supervisor.pid).children():
                    child.resume()
            supervisor.send_signal(signal.SIGTERM)
        for supervisor in supervisors:
            supervisor.wait(30)
        if supervisors:
            print(self.log_path.read_text())  # shown when a test fails

    def send(self, records, key=get_record_key, **options):
        """Send `records` through a plain Kafka producer, and wait for the acknowledgements.

        Args:
            records: Dictionaries are encoded as JSON. Bytes and None are sent unchanged.
            key: Returns the key of a dictionary. None sends dictionaries without a key.
            **options: Passed to `KafkaProducer.send`.
        """
        with KafkaProducer(bootstrap_servers=self.connection["kafka"], linger_ms=5) as producer:
            futures = []
            for record in records:
                if record is None or isinstance(record, bytes):
                    value = record
                    record_key = b"raw"
                else:
                    value = json.dumps(record).encode()
                    record_key = key(record).encode() if key else None
                futures.append(producer.send(self.topic, value=value, key=record_key, **options))
            for future in futures:
                future.get(60)


def restore_from_earliest(cluster, run_cli):
    """Assert that the workers exit and log the recovery command, then run it and restart them."""
    assert cluster.supervisors[-1].wait(60) == 1
    assert "streamer load --snapshot F --replace --from earliest" in cluster.log_path.read_text()
    run_cli(*cluster.arguments, "export", "snapshot", "-o", "F")
    cluster.wait_for_unassigned_shards()
    run_cli(*cluster.arguments, "load", "--snapshot", "F", "--replace", "--from", "earliest")
    cluster.start_workers()
