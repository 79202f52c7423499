"""An order in which requests that begin alike follow one another."""

import zlib
from collections.abc import Iterator
from typing import Any

import orjson

from app.infra.scratch import scratch_database
from app.ledger.requests import NewRequest

# About 64 tokens. Less than this in common saves too little to change the order for.
_BLOCK_BYTES = 256
# In the order in which they reach the model.
_PROMPT_FIELDS = ("model", "cache_salt", "tools", "instructions", "messages", "prompt", "input")


class PrefixOrder:
    def __init__(self) -> None:
        self._db = scratch_database(
            "CREATE TABLE lines (key, batch, number, lane, start, length, "
            "PRIMARY KEY (key, number)) WITHOUT ROWID"
        )

    def add(self, body: dict[str, Any], row: NewRequest) -> None:
        self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)", (_key(body), *row[:5]))

    def __iter__(self) -> Iterator[NewRequest]:
        """Each with its new position. The one that it came with is its index in the file."""
        rows = self._db.execute("SELECT * FROM lines ORDER BY key, number")
        for position, (_, batch, index, *place) in enumerate(rows):
            yield NewRequest._make((batch, position, *place, index))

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
