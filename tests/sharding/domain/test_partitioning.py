"""The mapping of users and partitions to shards, which stored data depends on."""

import subprocess
import sys

import pytest

from sharding.domain import partitioning

USERS = [f"user-{number}" for number in range(100)] + ["é語"]


def test_shard_is_crc32_modulo_shard_count():
    assert partitioning.get_shard("123456789", 1000) == 0xCBF43926 % 1000  # CRC-32's check value


def test_history_key_is_crc32_then_sha256_prefix():
    key = partitioning.get_history_key("abc")
    assert key == "352441c2" + "ba7816bf8f01cfea414140de"
    assert len(key) == partitioning.KEY_LENGTH


@pytest.mark.parametrize("shard_count", [1, 3, 8])
def test_shard_functions_agree(shard_count):
    expected = [partitioning.get_shard(user, shard_count) for user in USERS]
    keys = map(partitioning.get_history_key, USERS)
    assert partitioning.get_shards(USERS, shard_count) == expected
    assert [partitioning.get_shard_of_key(key, shard_count) for key in keys] == expected


def test_group_by_shard_keeps_order_and_duplicates():
    keys = ["00000005", "00000000", "00000001", "00000005"]
    assert partitioning.group_by_shard(keys, 4, partitioning.get_shard_of_key) == {
        0: ["00000000"],
        1: ["00000005", "00000001", "00000005"],
    }


def test_group_by_shard_defaults_to_user_ids():
    assert partitioning.group_by_shard(["123456789"], 1000) == {0xCBF43926 % 1000: ["123456789"]}


def test_routing_shards_are_assigned_round_robin():
    shards = [partitioning.get_routing_shard(partition, 3) for partition in range(5)]
    assert shards == [0, 1, 2, 0, 1]


def test_item_stream_keys_do_not_collide_with_partitions():
    assert list(map(partitioning.get_item_stream_key, range(3))) == [-1, -2, -3]


def test_ids_sort_by_length_then_code_points():
    ids = ["10", "é", "a", "9", "B", "09"]
    assert sorted(ids, key=partitioning.get_id_sort_key) == ["9", "B", "a", "é", "09", "10"]


def test_partitioning_and_constants_do_not_import_numpy():
    source = (
        "import sys, sharding.domain.constants, sharding.domain.partitioning; "
        "print('numpy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", source], text=True).strip() == "False"
