"""A fake Redis server, and the parts of redis-py that a deployment uses.

The Lua scripts are the real ones.
"""

import re
from collections import defaultdict
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import chain

from lupa.lua51 import LuaRuntime, lua_type
from redis import ConnectionError

from tests.simulation.faults import Fault
from tests.simulation.scheduler import yield_before

WRITE_COMMANDS = {"set", "hset", "sadd", "unlink", "eval"}
_lua = LuaRuntime(encoding=None)


@cache
def _compile_script(script):
    body = script.partition(b"\n")[2] if script.startswith(b"#!") else script
    return _lua.eval(b"function(call, KEYS, ARGV) local redis = {call = call} %b end" % body)


@cache
def _get_key_shard(key):
    hash_tag = re.search(r"{(\d+)}", key)
    return int(hash_tag[1]) if hash_tag else None


def _convert_to_lua(reply):
    """As in Redis, a missing value becomes false."""
    if isinstance(reply, list):
        return _lua.table_from([False if part is None else _convert_to_lua(part) for part in reply])
    return reply


def _convert_from_lua(reply):
    if lua_type(reply) == "table":
        return list(map(_convert_from_lua, reply.values()))
    return None if reply is False else reply


class FakeRedis:
    """The server. Each `_run_<command>` method implements one Redis command.

    Attributes:
        data: The keyspace.
        write_count: The number of requests and failovers that have changed `data`.
        undo_logs: By shard, the previous values of the keys of each write.
        delayed_writes: Functions that apply the writes for which a client has timed out.
    """

    def __init__(self):
        self.data = {}
        self.write_count = 0
        self.undo_logs = defaultdict(list)
        self.delayed_writes = []
        self._previous_values = {}  # of the keys that the current write has changed

    def execute_command(self, command, arguments):
        """Run a command and return its reply."""
        encoded = [value.encode() if isinstance(value, str) else value for value in arguments]
        return getattr(self, f"_run_{command}")(*encoded)

    def execute_write(self, shard, command, arguments):
        """Run a command on the keys of `shard`, record how to undo it, and return its reply."""
        self._previous_values = {}
        reply = self.execute_command(command, arguments)
        if self._previous_values:
            self.undo_logs[shard].append(self._previous_values)
            self.write_count += 1
        return reply

    def undo_writes(self, shard, write_count):
        """Undo a shard's last writes, as a failover to a lagging replica does."""
        undo_log = self.undo_logs[shard]
        for _ in range(min(write_count, len(undo_log))):
            for key, value in undo_log.pop().items():
                self.data.pop(key, None)
                if value is not None:
                    self.data[key] = value
        self.write_count += 1

    def _get_hash(self, key):
        return self.data.get(key, {})

    def _run_eval(self, script, key_count, *parameters):
        def call_command(command, *arguments):
            return _convert_to_lua(getattr(self, f"_run_{command.decode().lower()}")(*arguments))

        keys = _lua.table(*parameters[:key_count])
        arguments = _lua.table(*parameters[key_count:])
        return _convert_from_lua(_compile_script(script)(call_command, keys, arguments))

    def _run_get(self, key):
        return self.data.get(key)

    def _run_mget(self, *keys):
        return list(map(self.data.get, keys))

    def _run_exists(self, key):
        return int(key in self.data)

    def _run_hgetall(self, key):
        return list(chain.from_iterable(self._get_hash(key).items()))

    def _run_scan_iter(self, pattern):
        return [key for key in self.data if fnmatchcase(key, pattern)]

    def _run_hscan(self, key, *_):
        return [b"0", self._run_hgetall(key)]

    def _run_hkeys(self, key):
        return list(self._get_hash(key))

    def _run_hget(self, key, field):
        return self._get_hash(key).get(field)

    def _run_hmget(self, key, *fields):
        return list(map(self._get_hash(key).get, fields))

    def _run_smembers(self, key):
        return self.data.get(key, set())

    def _run_set(self, key, value):
        """Every write calls this, and none mutates a value, so the undo log needs no copies."""
        self._previous_values.setdefault(key, self.data.pop(key, None))
        if value not in (None, {}):
            self.data[key] = value

    def _run_append(self, key, value):
        self._run_set(key, self.data.get(key, b"") + value)

    def _run_hset(self, key, *pairs):
        self._run_set(key, self._get_hash(key) | dict(zip(pairs[::2], pairs[1::2], strict=True)))

    def _run_hdel(self, key, *fields):
        entries = self._get_hash(key).items()
        self._run_set(key, {field: value for field, value in entries if field not in fields})

    def _run_sadd(self, key, member):
        self._run_set(key, self._run_smembers(key) | {member})

    def _run_del(self, key):
        if deleted_count := self._run_exists(key):
            self._run_set(key, None)
        return deleted_count

    _run_unlink = _run_del

    def _run_rename(self, key, new_key):
        self._run_set(new_key, self.data[key])
        self._run_del(key)


class FakeRedisClient:
    """Replaces `redis.Redis`. It yields to the scheduler and injects faults for each request."""

    def __init__(self, server, faults):
        self._server = server
        self._should_inject_fault = faults.should_inject_fault

    def __getattr__(self, command):
        return lambda *arguments, **_: self.execute_command(command, *arguments)

    def ping(self):
        return True

    def close(self):
        pass

    def info(self, section):
        return {"used_memory": 0}

    def pipeline(self, transaction):
        return FakePipeline(self)

    def execute_command(self, command, *arguments):
        effect = command
        if command == "eval":
            script, key_count, key = arguments[:3]
            if "flags=no-writes" in script:
                # A fenced read. After the keys come the token and the command that it runs.
                token_index = 2 + key_count
                effect = arguments[token_index + 1].lower()
        else:
            key = arguments[0]
        shard = _get_key_shard(key)
        yield_before(effect, shard, key.rpartition(":")[2])
        if effect in WRITE_COMMANDS:
            return self._send_write(shard, command, arguments)
        if self._should_inject_fault(Fault.READ_FAILURE):
            raise ConnectionError
        return self._server.execute_command(command, arguments)

    def _send_write(self, shard, command, arguments):
        apply_write = partial(self._server.execute_write, shard, command, arguments)
        if self._should_inject_fault(Fault.DELAYED_WRITE):
            self._server.delayed_writes.append(apply_write)
            raise ConnectionError
        reply = apply_write()
        if self._should_inject_fault(Fault.LOST_REPLY):
            raise ConnectionError
        if self._should_inject_fault(Fault.RETRIED_WRITE):
            yield_before("retry", shard)
            return apply_write()
        return reply


class FakePipeline:
    """As in a Redis Cluster, other clients' commands may run between those of a pipeline."""

    def __init__(self, client):
        self._client = client
        self._commands = []

    def __getattr__(self, command):
        return partial(self.execute_command, command)

    def execute_command(self, command, *arguments):
        self._commands.append((command.lower(), *arguments))

    def execute(self):
        return [self._client.execute_command(*command) for command in self._commands]
