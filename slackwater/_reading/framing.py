"""Finds each JSON value in the text: one to a line, pretty-printed, or the items of an array.

After a broken value it finds the start of the next, so that one reading names every bad line.
"""

import re
from collections.abc import Iterator
from typing import Any

from slackwater._reading.limits import MAX_CONTAINERS, Limits
from slackwater._reading.problems import Problem, Refusal
from slackwater._reading.values import parse

# What holds no data between values: white space (Unicode's too), the byte-order marks of joined
# files, DOS's end-of-file mark and the separator of RFC 7464.
_INVISIBLE = "\x85\xa0\u200b\u2028\u2029\u3000\ufeff"
# Repeats are bounded because the regex engine keeps a frame for each.
_GAP = re.compile(rb"(?:[\s\x1a\x1e]+|%b){1,1024}" % "|".join(_INVISIBLE).encode())
_UP_TO_BRACKET = re.compile(rb'[^"{}\[\]]*(?:"[^"\\\n]*"[^"{}\[\]]*){0,256}')
_INSIDE_STRING = re.compile(rb'[^"\\\n]*(?:\\.[^"\\\n]*){0,256}')
# A line that can start a value: not a closing bracket, and not a key of the value before.
_LINE_START = re.compile(rb'\n([ \t]*)(?:(\{"custom_id")|(?!"\w{1,99}" ?:)[^\s}\]])')
_SCALAR = re.compile(rb'(?:null|true|false|[-+.\deE]+|"[^"\\\n]*")(?=\s*[,\]])')
_LOOKAHEAD = 256
_QUOTE, _NEWLINE, _COMMA, _OPEN_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b'"\n,{[]'

Row = tuple[int, Any]
"""The line on which a value starts, and the value."""


class Framer:
    """The buffer always starts at the next unread byte, which is on `_line`."""

    def __init__(self, text: Iterator[bytes], limits: Limits) -> None:
        self._text = text
        self._limits = limits
        self._buffer = bytearray()
        self._line = 1
        self._indent = 0
        self._request_indent = 0
        self._starts_line = True
        self._lost_track = False

    def rows(self) -> Iterator[Row | Problem]:
        try:
            first = self._next_byte()
            yield from self._arrays() if first == _OPEN_ARRAY else self._sequence()
        except Refusal as refusal:
            is_ours = refusal.code == "line_too_long"
            yield refusal.at(self._line + (0 if is_ours else self._buffer.count(b"\n")))

    def _sequence(self) -> Iterator[Row | Problem]:
        while self._next_byte() is not None:
            line = self._line
            row = self._whole_line() or self._value()
            yield row
            if self._next_byte() == _COMMA:
                self._drop(1)
            if isinstance(row, Problem) and self._line == line:
                self._drop(self._start_of_next())  # one problem is enough for a line

    def _arrays(self) -> Iterator[Row | Problem]:
        line = self._line
        while self._next_byte() == _OPEN_ARRAY:
            line = self._line
            yield from self._array()
        if self._next_byte() is not None:
            if not self._lost_track:
                message = (
                    f"More follows this JSON array, on line {self._line}. "
                    "Use one array, or one request on each line."
                )
                yield Problem("invalid_json_line", message, line)
            yield from self._sequence()

    def _array(self) -> Iterator[Row | Problem]:
        last_line = self._line
        self._drop(1)
        while (byte := self._next_byte()) != _CLOSE_ARRAY:
            if byte is None:
                if not self._lost_track:
                    message = "The JSON array is not closed: the file was cut short after this."
                    yield Problem("invalid_json_line", message, last_line)
                return
            if byte == _COMMA:
                yield Problem("invalid_json_line", "The array has an empty place.", self._line)
            elif scalar := _SCALAR.match(self._buffer, 0, _LOOKAHEAD):
                yield self._take(scalar.end())
            else:
                yield self._value()
            last_line = self._line
            if self._next_byte() == _COMMA:
                self._drop(1)
        self._drop(1)

    def _whole_line(self) -> Row | None:
        """The quick way for plain JSONL, which needs no search for the value's end."""
        end = self._buffer.find(b"\n") if self._starts_line else -1
        if not 1 < end <= self._limits.max_line_bytes:
            return None
        value = parse(self._buffer[:end], self._line, self._limits.max_depth)
        if isinstance(value, Problem):
            return None
        row = self._line, value
        del self._buffer[: end + 1]
        self._line += 1
        self._indent = 0
        return row

    def _value(self) -> Row | Problem:
        end = None
        if self._buffer[0] in b"{[":
            self._request_indent = self._indent
            end = self._end_of_brackets()
        if end is None:
            self._lost_track = True
            end = self._start_of_next()
        return self._take(end)

    def _take(self, end: int) -> Row | Problem:
        self._refuse_beyond(end)
        line = self._line
        value = parse(self._buffer[:end].rstrip(), line, self._limits.max_depth)
        self._drop(end)
        return value if isinstance(value, Problem) else (line, value)

    def _end_of_brackets(self) -> int | None:
        """Where the opening bracket is closed. None as soon as the value is plainly broken."""
        buffer = self._buffer
        position = depth = opened = 0
        inside = _UP_TO_BRACKET
        while True:
            skipped = inside.match(buffer, position)
            assert skipped, "both patterns match the empty string"
            position = skipped.end()
            # One byte more, so that a backslash is seen together with what it escapes.
            if position + 1 >= len(buffer) and self._grow():
                continue
            if position == len(buffer):
                return None
            byte = buffer[position]
            if byte == _QUOTE:
                inside = _INSIDE_STRING if inside is _UP_TO_BRACKET else _UP_TO_BRACKET
            elif inside is _INSIDE_STRING:
                if position + 1 == len(buffer) or _NEWLINE in (byte, buffer[position + 1]):
                    return None
                position += 1
            elif byte in b"{[":
                depth, opened = depth + 1, opened + 1
                if opened > MAX_CONTAINERS:
                    raise _too_long(f"{MAX_CONTAINERS:,} objects and arrays")
                if depth > self._limits.max_depth or self._starts_another_value(position):
                    return None
            else:
                depth -= 1
                if depth == 0:
                    return position + 1
            position += 1

    def _starts_another_value(self, position: int) -> bool:
        """Whether this bracket begins a line where the value before cannot go on."""
        if position == 0 or self._buffer[position - 1] != _NEWLINE:
            return False
        before = self._buffer[max(0, position - _LOOKAHEAD) : position].rstrip()
        return bool(before) and before[-1] not in b":[,"

    def _start_of_next(self) -> int:
        """The end of a broken value: before the next line that is not indented beneath it."""
        position = 0
        while True:
            for start in _LINE_START.finditer(self._buffer, position):
                if start[2] or len(start[1]) <= max(self._indent, self._request_indent):
                    return start.start()
            position = max(0, len(self._buffer) - _LOOKAHEAD)
            if not self._grow():
                return len(self._buffer)

    def _next_byte(self) -> int | None:
        """Skips to the next thing that matters, and returns its first byte."""
        buffer = self._buffer
        while True:
            while len(buffer) < _LOOKAHEAD and self._fill():
                pass
            if not buffer:
                return None
            if buffer[0] == _OPEN_OBJECT or not (gap := _GAP.match(buffer)):
                return buffer[0]
            end, starts_line = gap.end(), self._starts_line
            newline = buffer.rfind(b"\n", 0, end)
            self._drop(end)
            if newline >= 0:
                self._indent = end - newline - 1
            elif starts_line:
                self._indent += end
            self._starts_line = starts_line or newline >= 0

    def _drop(self, count: int) -> None:
        self._line += self._buffer.count(b"\n", 0, count)
        self._starts_line = False
        del self._buffer[:count]

    def _grow(self) -> bool:
        """More text for a value that has not ended yet."""
        self._refuse_beyond(len(self._buffer) - _LOOKAHEAD)
        return self._fill()

    def _fill(self) -> bool:
        chunk = next(self._text, None)
        self._buffer += chunk or b""
        return chunk is not None

    def _refuse_beyond(self, size: int) -> None:
        if size > self._limits.max_line_bytes:
            raise _too_long(f"{self._limits.max_line_bytes:,} bytes")


def _too_long(limit: str) -> Refusal:
    message = f"The request is longer than the limit of {limit}. The rest of the file was not read."
    return Refusal("line_too_long", message)
