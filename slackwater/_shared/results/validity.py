"""Whether an answer is what its request asked for. The service and the SDK both go by this.

The service checks schemas that any tenant may have written, so there a check has a time limit.
What cannot be decided within it passes, and is left to the SDK.
"""

import functools
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from slackwater._shared.results.result import Result
from slackwater._shared.results.status import Problem

INVALID, TRUNCATED, WHITESPACE = "invalid_answer", "truncated", "endless_whitespace"
MISMATCH = "The answer does not match the schema: "
LONGEST_MESSAGE = 300
_CUT_SHORT = "The answer ran into its token limit. Retry with a larger max_tokens."
_ENDLESS_WHITESPACE = (
    "The model wrote only whitespace until it was cut short, and would go on under any limit. "
    "A retry asks it not to. To rule it out, start vLLM with --structured-outputs-config "
    """'{"backend": "xgrammar", "disable_any_whitespace": true}'."""
)
# Indentation is deep if it is longer than this, and even then it has only one line break.
_LONGEST_INDENT = 24
# An ordinary check takes about a thousandth of this much processor time.
_CHECK_SECONDS = 0.25
# Compiling one cannot be interrupted.
_MOST_PATTERNS = 64
_give_up_at: ContextVar[float] = ContextVar("give_up_at")


def format_in(body: Mapping[str, Any]) -> Any:
    text = body.get("text")
    return text.get("format") if isinstance(text, Mapping) else body.get("response_format")


def schema_in(body: Mapping[str, Any]) -> Any:
    """The JSON Schema that a request asks for, or None."""
    given = format_in(body)
    if not isinstance(given, Mapping) or given.get("type") not in ("json_schema", "json_object"):
        return None
    inner = given.get("json_schema", given)
    return inner.get("schema", {}) if isinstance(inner, Mapping) else {}


def problem_of(result: Result, error: Exception) -> Problem:
    """What to say of an answer that could not be parsed, or that failed a check with `error`."""
    if result.finish_reason != "length":
        return Problem(INVALID, (MISMATCH + _first_fault(error))[:LONGEST_MESSAGE])
    texts = [text or "" for text in result.choices or ()]
    tails = [text[len(text.rstrip()) :] for text in texts]
    if any(len(tail) > _LONGEST_INDENT or tail.count("\n") > 2 for tail in tails):
        return Problem(WHITESPACE, _ENDLESS_WHITESPACE)
    return Problem(TRUNCATED, _CUT_SHORT)


def refuse(fault: Any) -> None:
    """The message leaves the value out, so that answers with the same fault are counted as one."""
    if fault:
        message = fault.message
        if fault.validator != "required":
            message = message.replace(repr(fault.instance), "the value", 1)
        place = fault.json_path.removeprefix("$").removeprefix(".")
        raise ValueError(": ".join(filter(None, [place[:80], message])))


def bounded_check(schema: Any, result: Result) -> Problem | None:
    """The service's verdict."""
    try:
        for text in result.choices or [None]:
            value = json.loads(text or "")
            refuse(_bounded_fault(schema, value))
    except (ValueError, RecursionError) as error:
        return problem_of(result, error)
    return None


def is_bounded(schema: Any) -> bool:
    """Whether the service can check answers against it."""
    return _validator(json.dumps(schema)) is not None


def _first_fault(error: Exception) -> str:
    if not hasattr(error, "errors"):
        return str(error)
    fault = error.errors()[0]
    message = fault["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ")
    return ": ".join(filter(None, [".".join(map(str, fault["loc"])), message]))


def _bounded_fault(schema: Any, value: Any) -> Any:
    try:
        validator = _validator(json.dumps(schema))
        _give_up_at.set(time.thread_time() + _CHECK_SECONDS)
        return validator and next(validator.iter_errors(value), None)
    except Exception:  # The time ran out, or the schema is broken or refers to itself forever.
        return None


@functools.lru_cache(8)
def _validator(schema_json: str) -> Any:
    import jsonschema
    import pydantic_core
    import referencing

    def prepared(part: dict[str, Any]) -> dict[str, Any]:
        if isinstance(part.get("$schema"), str):
            del part["$schema"]  # It would bring back the library's own, unbounded keywords.
        if isinstance(part.get("pattern"), str):
            _regex(part["pattern"])
        return part

    # The library matches these with Python's `re`, which can take exponential time.
    if '"patternProperties"' in schema_json:
        return None
    if schema_json.count('"pattern"') > _MOST_PATTERNS:
        return None
    try:
        schema = json.loads(schema_json, object_hook=prepared)
    except pydantic_core.SchemaError:
        return None
    draft = jsonschema.validators.validator_for(json.loads(schema_json))
    keywords = {**draft.VALIDATORS, "pattern": _pattern, "uniqueItems": _unique_items}
    timed = {name: functools.partial(_in_time, keyword) for name, keyword in keywords.items()}
    checker = jsonschema.validators.extend(draft, timed)  # type: ignore[no-untyped-call]
    # With an empty registry, a `$ref` to a URL is never fetched.
    return checker(schema, registry=referencing.Registry())


@functools.lru_cache(_MOST_PATTERNS)
def _regex(pattern: str) -> Any:
    """Pydantic's engine takes linear time, and so has no look-around."""
    from pydantic_core import SchemaValidator, core_schema

    return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))


def _in_time(keyword: Callable[..., Any], *arguments: Any) -> Any:
    if time.thread_time() > _give_up_at.get():
        raise TimeoutError
    return keyword(*arguments)


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Any]:
    from jsonschema import ValidationError

    if isinstance(value, str) and not _regex(pattern).isinstance_python(value):
        yield ValidationError(f"the value does not match {pattern!r}")


def _unique_items(validator: Any, wanted: bool, value: Any, schema: Any) -> Iterator[Any]:
    """The library compares every pair of objects."""
    from jsonschema import ValidationError

    items = value if wanted and isinstance(value, list) else []
    if len({json.dumps(item, sort_keys=True) for item in items}) < len(items):
        yield ValidationError("the value has non-unique elements")
