"""An order in which requests that begin alike follow one another."""

import zlib
from collections.abc import Iterator
from typing import Any

import orjson

from app.infra.scratch import scratch_database

# About 64 tokens. Less than this in common saves too little to change the order for.
_BLOCK_BYTES = 256
# In the order in which they reach the model.
_PROMPT_FIELDS = ("model", "cache_salt", "tools", "instructions", "messages", "prompt", "input")


class PrefixOrder:
    def __init__(self) -> None:
        self._db = scratch_database(
            "CREATE TABLE lines (key, number, lane, start, length, PRIMARY KEY (key, number)) "
            "WITHOUT ROWID"
        )

    def add(self, body: dict[str, Any], index: int, lane: int, offset: int, length: int) -> None:
        row = _key(body), index, lane, offset, length
        self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", row)

    def __iter__(self) -> Iterator[tuple[int, int, int, int]]:
        """What `add` was given, but for the bodies."""
        return self._db.execute(
            "SELECT number, lane, start, length FROM lines ORDER BY key, number"
        )

    def close(self) -> None:
        self._db.close()


def _key(body: dict[str, Any]) -> bytes:
    """A checksum for each whole block, so keys begin alike for as long as their prompts do."""
    try:
        prompt = orjson.dumps([body.get(n) for n in _PROMPT_FIELDS], option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:  # an integer beyond 64 bits
        return b""
    ends = range(_BLOCK_BYTES, len(prompt), _BLOCK_BYTES)
    return b"".join(zlib.crc32(prompt[end - _BLOCK_BYTES : end]).to_bytes(4) for end in ends)
