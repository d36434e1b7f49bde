"""The API keys of a server and their scopes, which environment variables configure."""

import re
from collections.abc import Mapping
from hashlib import sha256

from streamer.errors import BadUsage
from streamer.web.scopes import ADMIN, ALL_SCOPES, SCOPES

API_KEY_VARIABLE = "STREAMER_API_KEY"
SCOPED_KEYS_VARIABLE = "STREAMER_API_KEYS"
# RFC 6750's token syntax. It has no comma or colon, so a wrong separator of entries is detected.
TOKEN_PATTERN = re.compile(r"[A-Za-z0-9._~+/-]+=*")


class ApiKeys:
    """The valid keys. An instance is false if there are none.

    Only digests are stored, so the duration of a lookup reveals nothing about a key.

    Args:
        environment: `API_KEY_VARIABLE` is one key with all scopes. `SCOPED_KEYS_VARIABLE` has
            entries of the form `SCOPE,SCOPE:KEY`, separated by whitespace.

    Raises:
        BadUsage: A variable is malformed. The message contains no part of its value.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._scopes_by_digest: dict[bytes, frozenset[str]] = {}
        if api_key := environment.get(API_KEY_VARIABLE, "").strip():
            if not re.fullmatch("[!-~]+", api_key):
                raise BadUsage(
                    f"{API_KEY_VARIABLE} must be printable ASCII without spaces, "
                    "to be valid in a header"
                )
            self._add_key(api_key, ALL_SCOPES)
        for number, entry in enumerate(environment.get(SCOPED_KEYS_VARIABLE, "").split(), start=1):
            self._add_entry(entry, location=f"entry {number} of {SCOPED_KEYS_VARIABLE}")

    def __bool__(self) -> bool:
        return bool(self._scopes_by_digest)

    def get_scopes(self, token: bytes) -> frozenset[str]:
        """Return the scopes of a bearer token, which are empty if it is not a valid key."""
        return self._scopes_by_digest.get(sha256(token).digest(), frozenset())

    def _add_entry(self, entry: str, *, location: str) -> None:
        scope_names, _, key = entry.partition(":")
        scopes = frozenset(scope_names.split(","))
        if not key:
            raise BadUsage(f"{location} is not of the form SCOPES:KEY, as in read,write:KEY")
        if not scopes <= ALL_SCOPES:
            raise BadUsage(f"{location} has an unknown scope. Choose from {', '.join(SCOPES)}")
        if not TOKEN_PATTERN.fullmatch(key):
            raise BadUsage(
                f"{location} has an invalid key. Use letters, digits and -._~+/ with optional "
                "trailing =, and separate entries with spaces"
            )
        if self.get_scopes(key.encode()):
            raise BadUsage(
                f"{location} repeats the key of an earlier entry or of {API_KEY_VARIABLE}. "
                "List each key once, with all of its scopes"
            )
        self._add_key(key, ALL_SCOPES if ADMIN in scopes else scopes)

    def _add_key(self, key: str, scopes: frozenset[str]) -> None:
        self._scopes_by_digest[sha256(key.encode()).digest()] = scopes
