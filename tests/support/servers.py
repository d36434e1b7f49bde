"""The launcher's servers, with what only tests need: TLS, passwords and a Redis Cluster."""

import secrets
import selectors
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from socketserver import ThreadingTCPServer
from threading import Thread
from urllib.parse import quote

import redis

from deploy import servers
from deploy.dependencies import run_command
from deploy.servers import HOST, find_free_port


def create_certificates(directory):
    """Write a temporary ca.pem, and server.pem with a key and certificate for loopback."""
    directory.mkdir(parents=True, exist_ok=True)
    if (directory / "server.pem").exists():
        return
    request = "openssl req -x509 -config /dev/null -days 2 -nodes -newkey rsa:2048"
    authority = """-subj /CN=authority -keyout ca.key -out ca.pem
        -addext basicConstraints=critical,CA:true -addext keyUsage=critical,keyCertSign
        -addext subjectKeyIdentifier=hash"""
    server = f"""-subj /CN=localhost -keyout server.key -out server.crt -CA ca.pem -CAkey ca.key
        -addext subjectAltName=IP:{HOST},DNS:localhost -addext authorityKeyIdentifier=keyid"""
    for options in (authority, server):
        run_command(*request.split(), *options.split(), cwd=directory)
    parts = [(directory / name).read_text() for name in ("server.key", "server.crt")]
    (directory / "server.pem").write_text("".join(parts))


class Kafka(servers.Kafka):
    """With `secure`, it also listens on `ssl_address` and `sasl_address` (SASL_SSL).

    Clients trust `ca`, and log in as `username` with `password` by any of MECHANISMS.
    """

    MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")

    def __init__(self, directory, settings=None, secure=False):
        super().__init__(directory, settings)
        self.secure = secure
        if not secure:
            return
        create_certificates(self.directory)
        self.ca = self.directory / "ca.pem"
        self.username = "streamer"
        self.password = secrets.token_hex(8)
        self.listeners |= {"SSL": find_free_port(), "SASL_SSL": find_free_port()}
        self.ssl_address = f"{HOST}:{self.listeners['SSL']}"
        self.sasl_address = f"{HOST}:{self.listeners['SASL_SSL']}"
        module = "org.apache.kafka.common.security"
        plain = f'{module}.plain.PlainLoginModule required user_{self.username}="{self.password}";'
        scram = f"{module}.scram.ScramLoginModule required;"
        self.settings = {
            "listener.security.protocol.map": (
                "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL"
            ),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": "server.pem",
            "sasl.enabled.mechanisms": ",".join(self.MECHANISMS),
            "listener.name.sasl_ssl.plain.sasl.jaas.config": plain,
            "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": scram,
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": scram,
            **self.settings,
        }

    def _get_format_arguments(self):
        arguments = super()._get_format_arguments()
        if self.secure:
            account = f"[name={self.username},password={self.password}]"
            arguments += [f"--add-scram=SCRAM-SHA-{bits}={account}" for bits in (256, 512)]
        return arguments


class KafkaFollower(servers.Kafka):
    """A second broker in the cluster of `controller`."""

    def __init__(self, directory, controller):
        settings = {
            **controller.settings,
            "process.roles": "broker",
            "node.id": 2,
            "controller.quorum.voters": f"1@{HOST}:{controller.listeners['CONTROLLER']}",
        }
        super().__init__(directory, settings)
        self.settings["listeners"] = f"PLAINTEXT://{self.address}"


class TcpProxy(ThreadingTCPServer):
    """Forwards each new connection to `target_port`. Open connections keep their target."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__((HOST, 0), None)
        self.target_port = target_port
        self.port = self.server_address[1]
        Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, client, _):
        with suppress(OSError), socket.create_connection((HOST, self.target_port)) as server:
            peers = {client: server, server: client}
            with selectors.DefaultSelector() as selector:
                for connection in peers:
                    selector.register(connection, selectors.EVENT_READ)
                while True:
                    for key, _ in selector.select():
                        if not (data := key.fileobj.recv(65536)):
                            return
                        peers[key.fileobj].sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Redis(servers.Redis):
    """`url` carries the password and, with `tls`, the path of `ca`."""

    def __init__(self, directory, *arguments, password=None, tls=False):
        super().__init__(directory, *arguments)
        self.password = password
        self.tls = tls
        if password:
            self.arguments += ("--requirepass", password)
        if tls:
            create_certificates(self.directory)
            self.ca = self.directory / "ca.pem"
            self.arguments += ("--port", "0", "--tls-port", str(self.port))
            self.arguments += ("--tls-cert-file", "server.crt", "--tls-key-file", "server.key")
            self.arguments += ("--tls-auth-clients", "no")

    @property
    def url(self):
        credentials = f":{quote(self.password, safe='')}@" if self.password else ""
        if self.tls:
            return f"rediss://{credentials}{HOST}:{self.port}?ssl_ca_certs={quote(str(self.ca))}"
        return f"redis://{credentials}{HOST}:{self.port}"

    @property
    def store(self):
        """The value for `--store`."""
        return self.url

    @property
    def nodes(self):
        return [self]

    def execute_command(self, *arguments):
        """Run one Redis command on a new connection and return its reply."""
        with redis.from_url(self.url) as client:
            return client.execute_command(*arguments)


class RedisCluster:
    """Three masters, `nodes`, with a third of the slots each. `url` and `pid` are the first's."""

    SLOTS = 16_384

    def __init__(self, directory):
        self._bus_ports = [find_free_port() for _ in range(3)]
        self.nodes = [
            Redis(
                Path(directory, f"node{index}"),
                "--cluster-enabled",
                "yes",
                "--cluster-port",
                str(bus_port),
            )
            for index, bus_port in enumerate(self._bus_ports)
        ]

    @property
    def url(self):
        return self.nodes[0].url

    @property
    def store(self):
        """The value for `--store`."""
        return f"{self.url}?cluster=true"

    @property
    def pid(self):
        return self.nodes[0].pid

    def start(self):
        """Start the nodes, form the cluster if it is new, and wait until its state is ok."""
        with ExitStack() as on_failure, ExitStack() as connections:
            clients = [
                connections.enter_context(redis.from_url(on_failure.enter_context(node).url))
                for node in self.nodes
            ]
            if not clients[0].execute_command("CLUSTER SLOTS"):
                self._form_cluster(clients)
            deadline = time.monotonic() + 60
            while any(client.cluster("INFO")["cluster_state"] != "ok" for client in clients):
                assert time.monotonic() < deadline, "cluster_state is not ok after 60 s"
                time.sleep(0.05)
            on_failure.pop_all()
        return self

    def stop(self):
        for node in self.nodes:
            node.stop()

    def kill(self):
        for node in self.nodes:
            node.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def _form_cluster(self, clients):
        for index, client in enumerate(clients):
            first_slot = self.SLOTS * index // len(clients)
            end_slot = self.SLOTS * (index + 1) // len(clients)
            client.cluster("ADDSLOTSRANGE", first_slot, end_slot - 1)
            client.cluster("SET-CONFIG-EPOCH", index + 1)
            for node, bus_port in zip(self.nodes[:index], self._bus_ports, strict=False):
                client.cluster("MEET", HOST, node.port, bus_port)
