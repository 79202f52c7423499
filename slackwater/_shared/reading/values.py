"""One JSON value, parsed strictly, or the reason in a user's terms why it is none."""

import json
import math
from typing import Any, NoReturn

from slackwater._shared.reading.problems import InputProblem, Refusal, quoted

_KINDS: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}
_HINTS = (
    (("'", "True", "False", "None"), "This looks like Python's str(); write it with json.dumps()."),
    (("\u201c", "\u201d"), "JSON needs straight quotes, not typographic ones."),
    (("#", "//", "/*"), "JSON has no comments."),
    (("```",), "Remove the Markdown fence."),
)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, earlier in pairs:
            if earlier != value[key]:
                message = f"The key {quoted(key)} appears twice in one object, with two values."
                raise Refusal("invalid_json_line", message)
    return value


def _not_a_number(text: str) -> NoReturn:
    message = f"{text[:40]} is not a number that JSON can hold. Write null for a missing value."
    raise Refusal("invalid_json_line", message)


def _finite(text: str) -> float:
    number = float(text)
    return number if math.isfinite(number) else _not_a_number(text)


# Not orjson: it keeps the last of two equal keys, and rounds long integers, without a word.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=_finite, parse_constant=_not_a_number
)


def parse(source: bytes | bytearray, line: int, max_depth: int) -> Any | InputProblem:
    """The value of `source`, which starts on `line`."""
    try:
        text = source.decode()
        value, end = _DECODER.raw_decode(text)
        could_be_deep = source.count(b"{") + source.count(b"[") > max_depth
        if could_be_deep and _deeper_than(value, max_depth):
            return _too_deep(line, max_depth)
        if end < len(text) and (rest := text[end:].lstrip()):
            raise json.JSONDecodeError("Extra data", text, len(text) - len(rest))
    except UnicodeDecodeError as error:
        message = (
            f"The byte 0x{source[error.start]:02X} is not UTF-8, and the file does not say which "
            "encoding it has. Save it as UTF-8."
        )
        return InputProblem("invalid_encoding", message, line + source.count(b"\n", 0, error.start))
    except json.JSONDecodeError as error:
        return InputProblem("invalid_json_line", _explain(error), line + error.lineno - 1)
    except Refusal as refusal:
        return refusal.at(line)
    except RecursionError:
        return _too_deep(line, max_depth)
    except ValueError:
        return InputProblem("invalid_json_line", "A number has thousands of digits.", line)
    return value


def kind_of(value: Any) -> str:
    """A value's JSON type, as a message names it."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return _KINDS.get(type(value), "a number")


def _explain(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    if error.pos == len(error.doc):
        return "Not valid JSON: the request ends before it is complete."
    if error.msg.startswith("Unterminated string") or error.doc[error.pos] == "\n":
        return "Not valid JSON: a string is not closed. Inside one, write a line break as \\n."
    cause = error.msg.removesuffix(" at")
    hint = next((f" {hint}" for starts, hint in _HINTS if rest.startswith(starts)), "")
    # From 3.13 on, Python says so itself.
    if rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        hint = " JSON allows no comma before a closing bracket."
    if error.pos == 0 and not hint:
        hint = " A request is a JSON object; CSV and plain text are not read."
    return f"Not valid JSON: {cause[0].lower()}{cause[1:]} at {quoted(rest)}.{hint}"


def _deeper_than(value: Any, max_depth: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(max_depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def _too_deep(line: int, max_depth: int) -> InputProblem:
    message = f"The request is nested deeper than the limit of {max_depth} levels."
    return InputProblem("nesting_too_deep", message, line)
