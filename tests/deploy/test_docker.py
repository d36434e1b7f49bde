"""Checks of the Dockerfile and the Compose file that need no Docker engine."""

import os
import re
import subprocess
from xml.etree import ElementTree

import pytest
import redis

from deploy import dependencies
from deploy.servers import HOST, find_free_port
from tests.support.compose import SERVICES, get_service_command
from tests.support.kafka_helpers import create_topic, read_first_value, send_value
from tests.support.paths import PROJECT_ROOT
from tests.support.servers import Kafka, Redis
from tests.support.stub_programs import write_stub_program

DOCKERFILE = (PROJECT_ROOT / "deploy/Dockerfile").read_text()
COPIED_PATHS = " ".join(re.findall(r"COPY (?!--)(.+) \S+", DOCKERFILE)).split()


def test_ports_are_published_on_loopback_only():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert {port.split(":")[0] for port in ports} == {HOST}


def test_worker_service_has_no_setting_that_prevents_scaling():
    assert not {"ports", "container_name"} & SERVICES["worker"].keys()


def test_compose_and_launcher_use_the_same_kafka_version():
    version = ElementTree.parse(dependencies.POM).findtext(
        ".//*[groupId='org.apache.kafka']/version"
    )
    assert SERVICES["kafka"]["image"] == f"apache/kafka:{version}"


def test_broker_settings_work_for_containers_and_for_the_host(tmp_path):
    service = SERVICES["kafka"]
    broker = Kafka(tmp_path)
    broker.DEFAULTS = {}  # Compose's settings must be sufficient
    broker.CLUSTER_ID = service["environment"].get("CLUSTER_ID")
    container_address = SERVICES["worker"]["environment"]["STREAMER_KAFKA"]
    host_address = service["ports"][0].rpartition(":")[0]
    ports = {"19092": find_free_port(), "9092": find_free_port(), "9093": find_free_port()}

    def map_to_loopback(text):
        return re.sub(r"[\w.]*:(\d+)", lambda match: f"{HOST}:{ports[match[1]]}", str(text))

    broker.settings = {
        name.removeprefix("KAFKA_").lower().replace("_", "."): map_to_loopback(value)
        for name, value in service["environment"].items()
        if name.startswith("KAFKA_")
    } | {"log.dirs": "data"}
    advertised = re.findall(r"//([^,]+)", service["environment"]["KAFKA_ADVERTISED_LISTENERS"])
    assert advertised == [container_address, host_address]
    with broker:
        create_topic(map_to_loopback(container_address), "topic")
        send_value(map_to_loopback(container_address), "topic", b"across")
        assert (
            read_first_value(map_to_loopback(host_address), "topic", group_id="readers")
            == b"across"
        )


def test_redis_command_enables_persistence_and_disables_eviction(tmp_path):
    unsafe_arguments = ["--appendonly", "no", "--maxmemory-policy", "allkeys-lru"]
    with Redis(tmp_path, *unsafe_arguments, *SERVICES["redis"]["command"][1:]) as server:
        info = redis.from_url(server.url).info()
    assert (info["aof_enabled"], info["maxmemory_policy"]) == (1, "noeviction")


def test_worker_starts_only_after_status_succeeds(tmp_path):
    write_stub_program(tmp_path, "streamer", 'echo "$@" >> calls; test -e loaded')
    write_stub_program(tmp_path, "sleep", "touch loaded")
    command = get_service_command(SERVICES["worker"])
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, cwd=tmp_path, env={"PATH": path}, check=True, timeout=30)
    assert (tmp_path / "calls").read_text().split() == ["status", "status", "worker"]


def test_image_compiles_and_runs_without_root():
    [(user, later_instructions)] = re.findall(r"^USER (\d+)$((?s:.*))", DOCKERFILE, re.MULTILINE)
    assert int(user) > 0
    assert "USER" not in later_instructions
    assert "RUN streamer demo" in later_instructions


@pytest.mark.parametrize("source", COPIED_PATHS)
def test_copied_path_is_in_the_build_context(source):
    assert (PROJECT_ROOT / source).exists()
    assert f"!{source}" in (PROJECT_ROOT / ".dockerignore").read_text().splitlines()
