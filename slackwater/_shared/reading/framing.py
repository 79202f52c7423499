"""Finds each JSON value in the text: one to a line, pretty-printed, or the items of an array.

After a broken value it finds the start of the next, so that one reading names every bad line.
"""

import re
from collections.abc import Iterator
from typing import Any

from slackwater._shared.reading.limits import CHUNK_BYTES, MAX_CONTAINERS, ReadLimits
from slackwater._shared.reading.problems import InputProblem, Refusal
from slackwater._shared.reading.values import parse

# Between values these hold no data: white space (Unicode's too), the byte-order marks of joined
# files, DOS's end-of-file mark and the separator of RFC 7464.
_INVISIBLE = "\x85\xa0\u200b\u2028\u2029\u3000\ufeff"
_GAP = re.compile(rb"(?:[\s\x1a\x1e]+|%b){1,1024}" % "|".join(_INVISIBLE).encode())
# A string ends with its line at the latest. Possessive repeats keep the regex's memory flat.
_NEXT_BRACKET = re.compile(rb'[^]["{}]*(?:"[^"\\\n]*(?:\\.?[^"\\\n]*)*+"?[^]["{}]*)*+(.?)')
_SCALAR = re.compile(rb'(?:null|true|false|[-+.\deE]+|"[^"\\\n]*")(?=\s*[,\]])')
# A line can start a value unless it has a closing bracket, or a key of the value before.
_LINE_START = re.compile(rb'\n([ \t]*)(?:(\{"custom_id")|(?!"\w{1,99}" ?:)[^\s}\]])')
_LOOKAHEAD = 256

Row = tuple[int, Any]
"""The line on which a value starts, and the value."""


class Framer:
    """The buffer always starts at the next unread byte, which is at `_line` and `_column`."""

    def __init__(self, text: Iterator[bytes], limits: ReadLimits) -> None:
        self._text, self._limits = text, limits
        self._buffer = bytearray()
        self._line, self._column = 1, 0

    def rows(self) -> Iterator[Row | InputProblem]:
        try:
            yield from self._arrays()
            while self._peek():
                line = self._line
                yield (row := self._whole_line() or self._value())
                self._skip(b",")
                if isinstance(row, InputProblem) and self._line == line:
                    self._drop(self._start_of_next(0))  # One problem is enough for a line.
        except Refusal as refusal:
            is_ours = refusal.code == "line_too_long"
            yield refusal.at(self._line + (0 if is_ours else self._buffer.count(b"\n")))

    def _arrays(self) -> Iterator[Row | InputProblem]:
        """After a broken item the array's own end is uncertain, so nothing is said of it."""
        start, intact = 0, True
        while self._skip(b"["):
            start = last = self._line
            while (byte := self._peek()) not in (b"]", b""):
                if byte == b",":
                    yield InputProblem(
                        "invalid_json_line", "The array has an empty place.", self._line
                    )
                else:
                    scalar = _SCALAR.match(self._buffer, 0, _LOOKAHEAD)
                    yield (row := self._take(scalar.end()) if scalar else self._value())
                    intact = intact and not isinstance(row, InputProblem)
                last = self._line
                self._skip(b",")
            if not self._skip(b"]") and intact:
                message = "The JSON array is not closed: the file was cut short after this."
                yield InputProblem("invalid_json_line", message, last)
        if start and intact and self._peek():
            message = f"More follows this JSON array, on line {self._line}. Use one array or none."
            yield InputProblem("invalid_json_line", message, start)

    def _whole_line(self) -> Row | None:
        """The quick way for plain JSONL. A line of one chunk cannot hold too many containers."""
        end = -1 if self._column else self._buffer.find(b"\n", 0, CHUNK_BYTES)
        if not 1 < end <= self._limits.max_line_bytes:
            return None
        value = parse(self._buffer[:end], self._line, self._limits.max_depth)
        if isinstance(value, InputProblem):
            return None
        del self._buffer[: end + 1]
        self._line += 1
        return self._line - 1, value

    def _value(self) -> Row | InputProblem:
        return self._take(self._end_of_brackets() or self._start_of_next(self._column))

    def _take(self, end: int) -> Row | InputProblem:
        self._refuse_beyond(end)
        line = self._line
        value = parse(self._buffer[:end].rstrip(), line, self._limits.max_depth)
        self._drop(end)
        return value if isinstance(value, InputProblem) else (line, value)

    def _end_of_brackets(self) -> int | None:
        """Where the opening bracket is closed. None as soon as the value is plainly broken."""
        buffer, end, depth, opened = self._buffer, 0, 0, 0
        while buffer[0] in b"{[" and (found := _NEXT_BRACKET.match(buffer, end)):
            if not found[1]:
                if self._grow():
                    continue
                break
            end = found.end()
            if found[1] in b"}]":
                if (depth := depth - 1) == 0:
                    return end
                continue
            depth, opened = depth + 1, opened + 1
            self._refuse_beyond(opened, MAX_CONTAINERS, "objects and arrays")
            # A bracket that begins a line, where the value cannot go on, starts the next value.
            before = buffer[max(0, end - _LOOKAHEAD) : end - 1].rstrip(b" \t")
            is_next = before.endswith(b"\n") and before.rstrip()[-1:] not in b":[,"
            if is_next or depth > self._limits.max_depth:
                break
        return None

    def _start_of_next(self, indent: int) -> int:
        """The end of a broken value: before the next line that is not indented beneath it."""
        while True:
            for start in _LINE_START.finditer(self._buffer):
                if start[2] or len(start[1]) <= indent:
                    return start.start()
            if not self._grow():
                return len(self._buffer)

    def _peek(self) -> bytes:
        """Skips to the next thing that matters, and returns its first byte."""
        while True:
            if len(self._buffer) < _LOOKAHEAD:
                self._fill(_LOOKAHEAD)
            if not (gap := _GAP.match(self._buffer)):
                return bytes(self._buffer[:1])
            self._drop(gap.end())

    def _skip(self, byte: bytes) -> bool:
        if found := self._peek() == byte:
            self._drop(1)
        return found

    def _drop(self, count: int) -> None:
        newline = self._buffer.rfind(b"\n", 0, count)
        self._column = self._column + count if newline < 0 else count - newline - 1
        self._line += self._buffer.count(b"\n", 0, count)
        del self._buffer[:count]

    def _grow(self) -> bool:
        """A long value grows by a share of its size, since each step searches it again."""
        size = len(self._buffer)
        self._refuse_beyond(size - _LOOKAHEAD)
        self._fill(min(size + size // 2, self._limits.max_line_bytes + _LOOKAHEAD) + 1)
        return len(self._buffer) > size

    def _fill(self, size: int) -> None:
        while len(self._buffer) < size and (chunk := next(self._text, None)) is not None:
            self._buffer += chunk

    def _refuse_beyond(self, count: int, limit: int = 0, unit: str = "bytes") -> None:
        if count > (limit := limit or self._limits.max_line_bytes):
            message = f"The request is longer than the limit of {limit:,} {unit}."
            raise Refusal("line_too_long", f"{message} The rest of the file was not read.")
