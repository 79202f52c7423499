"""JSON lines that every reader splits in the same places."""

import json
from typing import Any

import orjson

# `str.splitlines`, which several Batch clients use, breaks at these.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


def dump_line(value: Any) -> bytes:
    try:
        line = orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError:
        # A lone surrogate, an integer beyond 64 bits, or very deep nesting.
        return json.dumps(value, separators=(",", ":")).encode() + b"\n"
    if not line.isascii():
        for raw, escaped in _LINE_BREAKS:
            line = line.replace(raw, escaped)
    return line
