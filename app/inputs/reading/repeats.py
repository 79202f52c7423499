"""Finds repeated ids among millions, in linear time and a few megabytes."""

import os
import struct
from array import array
from collections.abc import Iterator
from hashlib import blake2b
from typing import BinaryIO

from slackwater._shared.reading.problems import InputProblem, quoted

# An id's digest, its line, and the offset and length of its text in the scratch file.
_RECORD = struct.Struct("<16sQQH")
# Ten million ids leave ten thousand in a bucket, which is all that is ever compared at once.
_BUCKETS = 1024
_BLOCK_BYTES = 32 * _RECORD.size
_SHOWN_CHARACTERS = 100


class RepeatFinder:
    """Deals ids into buckets on disk by their digest, and at the end searches each bucket.

    A set of ten million ids would take a gigabyte, and an index on disk a seek for each.
    """

    def __init__(self, scratch: BinaryIO) -> None:
        self._file = scratch
        self._size = 0
        self._unwritten = [bytearray() for _ in range(_BUCKETS)]
        self._blocks = [array("Q") for _ in range(_BUCKETS)]
        self._salt = os.urandom(16)  # so that no file can aim at one bucket

    def add(self, custom_id: str, line: int) -> None:
        digest = blake2b(custom_id.encode(), digest_size=16, salt=self._salt).digest()
        shown = custom_id[:_SHOWN_CHARACTERS].encode()
        bucket = (digest[0] << 8 | digest[1]) % _BUCKETS
        records = self._unwritten[bucket]
        records += _RECORD.pack(digest, line, self._append(shown), len(shown))
        if len(records) == _BLOCK_BYTES:
            self._blocks[bucket].append(self._append(records))
            records.clear()

    def repeats(self) -> Iterator[InputProblem]:
        """Each use of an id but its first, in no particular order."""
        self._file.flush()
        for bucket in range(_BUCKETS):
            first_lines: dict[bytes, int] = {}
            for digest, line, offset, length in self._records(bucket):
                if digest not in first_lines:
                    first_lines[digest] = line
                    continue
                shown = quoted(os.pread(self._file.fileno(), length, offset).decode())
                message = f"The custom_id {shown} is already used on line {first_lines[digest]}."
                yield InputProblem("duplicate_custom_id", message, line, "custom_id")

    def _records(self, bucket: int) -> Iterator[tuple[bytes, int, int, int]]:
        for offset in self._blocks[bucket]:
            yield from _RECORD.iter_unpack(os.pread(self._file.fileno(), _BLOCK_BYTES, offset))
        yield from _RECORD.iter_unpack(self._unwritten[bucket])

    def _append(self, data: bytes | bytearray) -> int:
        offset = self._size
        self._size += self._file.write(data)
        return offset
