"""Apache Kafka and Redis as processes on loopback, each with all its files in one directory."""

import json
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from random import SystemRandom
from typing import Self

import psutil

from deploy import dependencies
from deploy.dependencies import LaunchError

HOST = "127.0.0.1"
START_TIMEOUT_SECONDS = 120
STOP_TIMEOUT_SECONDS = 30
POLL_INTERVAL_SECONDS = 0.02

# Below the ephemeral port range, so that no outgoing connection takes the port of a server that
# is restarting.
_candidate_ports = iter(SystemRandom().sample(range(20_000, 32_000), k=12_000))


def find_free_port(*preferred_ports: int) -> int:
    """Return the first free port of `preferred_ports`, or else a random free port."""
    return next(filter(_is_free, preferred_ports), None) or next(filter(_is_free, _candidate_ports))


def _is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


class Server(ABC):
    """A server that any process can find and stop through its directory.

    Args:
        directory: Contains the server's configuration, data, log and process id.
        port: The client port, or None for a random free port.
    """

    name: str
    ready_line: bytes

    def __init__(self, directory: str | Path, port: int | None) -> None:
        self.directory = Path(directory).resolve()
        self.port = port or find_free_port()
        self.config = self.directory / f"{self.name.lower()}.conf"
        self.log = self.directory / f"{self.name.lower()}.log"
        self._state_path = self.directory / f"{self.name.lower()}.json"
        self._process: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def _prepare_command(self) -> list[str | Path]:
        """Write `config`, and return a command line that contains its path."""

    @property
    def pid(self) -> int | None:
        """The running server's process id. Ids are reused, so the command line must match too."""
        with suppress(FileNotFoundError, psutil.Error):
            process = psutil.Process(json.loads(self._state_path.read_text())["pid"])
            if str(self.config) in process.cmdline():
                return process.pid
        return None

    @property
    def last_port(self) -> int | None:
        """The port of the latest start in this directory."""
        return (
            json.loads(self._state_path.read_text())["port"] if self._state_path.exists() else None
        )

    def start(self, *, detach: bool = False) -> Self:
        """Start the server unless it is running, and wait until it is ready.

        Args:
            detach: Start it in a new session, so that it outlives the terminal.

        Raises:
            LaunchError: The server exited, or was not ready within `START_TIMEOUT_SECONDS`.
        """
        if self.pid:
            return self
        self.directory.mkdir(parents=True, exist_ok=True)
        command = self._prepare_command()
        with self.log.open("ab") as log:
            offset = log.tell()
            self._process = subprocess.Popen(
                command,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=detach,
            )
        try:
            self._state_path.write_text(json.dumps({"pid": self._process.pid, "port": self.port}))
            self._wait_until_ready(self._process, offset)
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self) -> None:
        """Shut the server down cleanly, or kill it after `STOP_TIMEOUT_SECONDS`."""
        self._signal_and_wait(psutil.Process.terminate)
        self.kill()

    def kill(self) -> None:
        """Send SIGKILL and wait until the server has exited."""
        self._signal_and_wait(psutil.Process.kill)
        if self._process:  # kill and reap the subprocess even if its directory was deleted
            self._process.kill()
            self._process.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _wait_until_ready(self, process: subprocess.Popen[bytes], offset: int) -> None:
        # Poll the log rather than the port, on which another program might be listening.
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self.ready_line not in self.log.read_bytes()[offset:]:
            if process.poll() is not None or time.monotonic() > deadline:
                raise LaunchError(f"{self.name} did not start. The reason is in {self.log}")
            time.sleep(POLL_INTERVAL_SECONDS)

    def _signal_and_wait(self, send_signal: Callable[[psutil.Process], None]) -> None:
        if not (pid := self.pid):
            return
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            send_signal(process)
            process.resume()  # a suspended process would not handle the signal
            # An orphan remains a zombie if init does not reap it, as in many containers.
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(POLL_INTERVAL_SECONDS)


class Redis(Server):
    """Redis with an append-only file. `arguments` go to redis-server and override `config`."""

    name = "Redis"
    ready_line = b"Ready to accept connections"

    def __init__(self, directory: str | Path, *arguments: str, port: int | None = None) -> None:
        super().__init__(directory, port)
        self.arguments = arguments

    @property
    def url(self) -> str:
        """The URL that clients connect to."""
        return f"redis://{HOST}:{self.port}"

    def _prepare_command(self) -> list[str | Path]:
        self.config.write_text(
            f"bind {HOST}\n"
            f"port {self.port}\n"
            "appendonly yes\n"
            'save ""\n'
            "maxmemory-policy noeviction\n"
            "set-proc-title no\n"  # preserves the command line that `pid` matches
        )
        return [dependencies.find_redis_server(), self.config, *self.arguments]


class Kafka(Server):
    """One KRaft node, both broker and controller. `settings` are broker properties."""

    name = "Kafka"
    ready_line = b"Kafka Server started"

    CLUSTER_ID = "c3RyZWFtZXItbG9jYWwtMQ"
    # The C1 compiler and the serial collector start faster and leave more CPU for workers.
    JAVA_OPTIONS: tuple[str, ...] = ("-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")
    DEFAULTS: Mapping[str, object] = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "log.dirs": "data",
        "controller.listener.names": "CONTROLLER",
        "inter.broker.listener.name": "PLAINTEXT",
        "auto.create.topics.enable": "false",
        # The internal topics, sized for one node.
        "offsets.topic.num.partitions": 1,
        "offsets.topic.replication.factor": 1,
        "transaction.state.log.num.partitions": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "share.coordinator.state.topic.replication.factor": 1,
        "share.coordinator.state.topic.min.isr": 1,
        # No initial rebalance delay, and short session timeouts are allowed for fast failover.
        "group.initial.rebalance.delay.ms": 0,
        "group.min.session.timeout.ms": 1000,
        # Fast start-up, and low CPU and memory use while idle.
        "broker.heartbeat.interval.ms": 500,
        "broker.session.timeout.ms": 3000,  # delays the restart of a killed broker
        "metadata.max.idle.interval.ms": 0,
        "log.cleaner.dedupe.buffer.size": 4 << 20,
    }

    def __init__(
        self,
        directory: str | Path,
        settings: Mapping[str, object] | None = None,
        *,
        port: int | None = None,
    ) -> None:
        super().__init__(directory, port)
        self.settings = dict(settings or {})
        self.listeners = {"CONTROLLER": find_free_port()}  # in addition to PLAINTEXT on `port`

    @property
    def address(self) -> str:
        """The bootstrap address of the PLAINTEXT listener."""
        return f"{HOST}:{self.port}"

    def _prepare_command(self) -> list[str | Path]:
        ports = {"PLAINTEXT": self.port, **self.listeners}
        properties = {
            **self.DEFAULTS,
            "listeners": ",".join(f"{name}://{HOST}:{port}" for name, port in ports.items()),
            "controller.quorum.voters": f"1@{HOST}:{ports['CONTROLLER']}",
            **self.settings,
        }
        self.config.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        java: list[str | Path] = [dependencies.find_java(), *self.JAVA_OPTIONS]
        java += ["-cp", dependencies.fetch_kafka_jars() / "*"]
        if not (self.directory / "data" / "meta.properties").exists():
            dependencies.run_command(
                *java, "kafka.tools.StorageTool", *self._get_format_arguments(), cwd=self.directory
            )
        return [*java, "kafka.Kafka", self.config]

    def _get_format_arguments(self) -> list[str]:
        return ["format", f"--cluster-id={self.CLUSTER_ID}", f"--config={self.config}"]
