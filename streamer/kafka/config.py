"""Kafka client settings: the defaults, and the `name=value` file behind `--kafka-config`."""

import configparser
import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer

from streamer.errors import BadUsage

# The settings file may override these.
DEFAULT_SETTINGS: dict[str, Any] = {
    "client_id": "streamer",
    "bootstrap_timeout_ms": 4_000,
    "request_timeout_ms": 7_000,
    "delivery_timeout_ms": 8_000,
    "max_block_ms": 4_000,
    "reconnect_backoff_max_ms": 2_000,
    "session_timeout_ms": 10_000,
    "heartbeat_interval_ms": 1_000,
    "max_poll_records": 50_000,
    "batch_size": 0,  # records are batches already
    "metrics_enabled": False,
}
# The guarantees depend on these, so the settings file cannot override them.
FIXED_SETTINGS = {
    "acks": -1,
    "enable_idempotence": True,
    "transactional_id": None,
    "allow_auto_create_topics": False,
    "enable_auto_commit": False,
    "auto_offset_reset": "none",
    "isolation_level": "read_committed",
    "group_id": None,
}

# librdkafka's names, where they differ from kafka-python's by more than dots for underscores.
SETTING_ALIASES = {
    "compression_codec": "compression_type",
    "sasl_mechanisms": "sasl_mechanism",
    "sasl_username": "sasl_plain_username",
    "sasl_password": "sasl_plain_password",
    "ssl_ca_location": "ssl_cafile",
    "ssl_certificate_location": "ssl_certfile",
    "ssl_key_location": "ssl_keyfile",
    "ssl_key_password": "ssl_password",
}
PATH_SETTINGS = ("ssl_cafile", "ssl_certfile", "ssl_keyfile")
LIBRARY_DEFAULTS = {
    **KafkaAdminClient.DEFAULT_CONFIG,
    **KafkaProducer.DEFAULT_CONFIG,
    **KafkaConsumer.DEFAULT_CONFIG,
}
del LIBRARY_DEFAULTS["kafka_client"]  # `compat.create_client` sets it


def read_config(path: str) -> dict[str, Any]:
    """Read a settings file. No error message quotes a value, since it may be a secret.

    Returns:
        Keyword arguments for kafka-python's clients.

    Raises:
        BadUsage: The file is unreadable, or has an unknown setting or an invalid value.
    """
    parser = configparser.ConfigParser(interpolation=None, delimiters=("=",), strict=False)
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()
        parser.read_file(["[kafka]", *map(str.strip, lines)])
    except OSError as error:
        raise BadUsage(f"cannot read the Kafka settings in {path}: {error.strerror}") from None
    except (configparser.Error, UnicodeError):
        raise BadUsage(f"{path} must be UTF-8 text with one name=value on each line") from None
    settings: dict[str, Any] = {}
    for section in parser.values():
        for key, text in section.items():
            name = key.replace(".", "_").replace("-", "_")
            name = SETTING_ALIASES.get(name, name)
            if name not in LIBRARY_DEFAULTS:
                raise _build_unknown_setting_error(path, lines, key=key, name=name)
            if name != "acks":  # always "all", whatever the file says
                settings[name] = _parse_value(path, name=name, text=text)
    return settings


def _parse_value(path: str, *, name: str, text: str) -> object:
    default = LIBRARY_DEFAULTS[name]
    if isinstance(default, int | float) or name.endswith("_bytes"):
        try:
            return msgspec.json.decode(text.lower(), type=bool | int | float)
        except msgspec.DecodeError:
            expected = "true or false" if isinstance(default, bool) else "a number"
            raise BadUsage(f"{path}: {name} must be {expected}") from None
    if name in PATH_SETTINGS and not os.access(text, os.R_OK):
        raise BadUsage(f"{path}: cannot read its {name}, {text}")
    if name in ("security_protocol", "sasl_mechanism"):
        return text.upper()
    if name == "compression_type":
        return None if text.lower() == "none" else text.lower()
    if name == "api_version":
        return _parse_api_version(path, text)
    return text


def _parse_api_version(path: str, text: str) -> tuple[int, ...] | None:
    if text.lower() == "auto":
        return None
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)+", text):
        raise BadUsage(f"{path}: api_version must be auto or a Kafka version such as 2.7")
    return tuple(map(int, text.split(".")))


def _build_unknown_setting_error(path: str, lines: list[str], *, key: str, name: str) -> BadUsage:
    line_number = next(
        number for number, line in enumerate(lines, 1) if line.strip().lower().startswith(key)
    )
    if name == "sasl_jaas_config":
        suggestions = ["sasl_plain_username and sasl_plain_password"]
    else:
        suggestions = get_close_matches(name, LIBRARY_DEFAULTS)
    hint = f": try {suggestions[0]}" if suggestions else ""
    return BadUsage(f"line {line_number} of {path} is not one of kafka-python's settings{hint}")
