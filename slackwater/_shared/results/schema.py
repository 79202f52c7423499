"""The shape that answers are asked to have: a pydantic class, or a JSON Schema.

Each means what it does in OpenAI's `parse()`. vLLM uses a schema only as a grammar, so every field
has to be made required, and the descriptions have to be put in the prompt.
"""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from slackwater._shared.results.result import Line, Result, parse_result
from slackwater._shared.results.validity import format_in, is_bounded, problem_of, refuse

if TYPE_CHECKING:
    from pydantic import BaseModel

# The keywords under which a schema describes values. Those that state conditions are left alone.
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DIRECTLY = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


@dataclass(frozen=True)
class AnswerSchema:
    wrapper: dict[str, Any]
    """As OpenAI's `json_schema`: `name`, `schema`, and perhaps `description` and `strict`."""
    model: "type[BaseModel] | None" = None

    @classmethod
    def of(cls, given: Any) -> "AnswerSchema":
        """From a class, a schema, or a schema inside OpenAI's `response_format`."""
        if isinstance(given, type) and hasattr(given, "model_json_schema"):
            return cls(_strict(_wrapped(given.model_json_schema())), given)
        if not isinstance(given, Mapping):
            raise TypeError(f"response_format takes a pydantic class or a dict, not {given!r:.80}.")
        wrapper = _checked(_wrapped(given))
        return cls(wrapper if wrapper.get("strict") is False else _strict(wrapper))

    @classmethod
    def in_body(cls, body: Mapping[str, Any]) -> "AnswerSchema | None":
        given = format_in(body)
        asks = isinstance(given, Mapping) and given.get("type") == "json_schema"
        return cls(_checked(_wrapped(given))) if asks else None

    @property
    def json_schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = self.wrapper["schema"]
        return schema

    def add_to(self, body: dict[str, Any], endpoint: str) -> None:
        if format_in(body) is not None:
            raise ValueError("it has a response format of its own, and response_format= another")
        if endpoint.endswith("/responses"):
            asked = {"format": {"type": "json_schema", **self.wrapper}}
            body["text"] = {**(body.get("text") or {}), **asked}
        else:
            body["response_format"] = {"type": "json_schema", "json_schema": self.wrapper}

    @cached_property
    def instructions(self) -> str | None:
        """What the model has to read. Names it needs not be told, since it writes them itself."""
        purpose = self.wrapper.get("description")
        if not (purpose or any(part.get("description") for part in _parts(self.json_schema))):
            return None
        schema = json.dumps(self.json_schema, ensure_ascii=False)
        return "\n".join(filter(None, [purpose, "Answer in JSON with this schema:", schema]))

    @cached_property
    def needs_client(self) -> bool:
        """Whether it may refuse an answer that the service has let pass."""
        return bool(self.model) or not is_bounded(self.json_schema)

    def applied(self, result: Result) -> Result:
        """With `parsed`, or else with the reason as its `error`."""
        if result.error:
            return result
        try:
            parsed = [self._parse(text or "") for text in result.choices or [None]]
        except (ValueError, RecursionError) as error:
            return replace(result, error=problem_of(result, error))
        return replace(result, parsed=parsed[0])

    def values(self, parsed: Any) -> Any:
        """As plain JSON values, so that a table is the same with the class and without it."""
        return parsed.model_dump(mode="json", by_alias=True) if self.model else parsed

    def of_values(self) -> dict[str, Any]:
        return (
            self.model.model_json_schema(mode="serialization") if self.model else self.json_schema
        )

    def __reduce__(self) -> tuple[type["AnswerSchema"], tuple[Any, ...]]:
        return type(self), (self.wrapper, self.model)

    def _parse(self, text: str) -> Any:
        parsed = self.model.model_validate_json(text) if self.model else json.loads(text)
        faults = self._validator.iter_errors(json.loads(text) if self.model else parsed)
        if self.model:
            # The class has judged all else, but it would pass a default off as the model's answer.
            causes = (cause for fault in faults for cause in (fault, *fault.context))
            faults = (cause for cause in causes if cause.validator == "required")
        refuse(next(faults, None))
        return parsed

    @cached_property
    def _validator(self) -> Any:
        import jsonschema
        import referencing

        checker = jsonschema.validators.validator_for(self.json_schema)
        if self.model:
            # A class's patterns are in Rust's syntax, which Python may not read.
            unchecked = dict.fromkeys(["pattern", "patternProperties"], lambda *_: ())
            checker = jsonschema.validators.extend(checker, unchecked)  # type: ignore[no-untyped-call]
        # With an empty registry, a `$ref` to a URL is never fetched.
        return checker(self.json_schema, registry=referencing.Registry())


def _wrapped(given: Mapping[str, Any]) -> dict[str, Any]:
    inner = given.get("json_schema", given)
    wrapper = {k: v for k, v in inner.items() if k != "type"} if "schema" in inner else {}
    schema = copy.deepcopy(dict(inner.get("schema", inner)))
    name = re.sub(r"[^\w-]", "_", str(schema.get("title") or "answer"), flags=re.ASCII)
    return {"name": name[:64], **wrapper, "schema": schema}


def _checked(wrapper: dict[str, Any]) -> dict[str, Any]:
    import jsonschema

    try:
        jsonschema.validators.validator_for(wrapper["schema"]).check_schema(wrapper["schema"])
    except jsonschema.SchemaError as error:
        raise ValueError(f"The schema is wrong at {error.json_path}: {error.message}") from None
    return wrapper


def _strict(wrapper: dict[str, Any]) -> dict[str, Any]:
    parts = list(_parts(wrapper["schema"]))
    # The parts of an `allOf` each name only some of an object's fields.
    may_close = all(len(part.get("allOf", ())) < 2 for part in parts)
    for part in parts:
        if fields := part.get("properties"):
            part["required"] = list(dict.fromkeys([*fields, *part.get("required", ())]))
            if may_close and len(part["required"]) == len(fields):
                part.setdefault("additionalProperties", False)
        if "default" in part and part["default"] is None:
            del part["default"]
    return wrapper | {"strict": True}


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema, and those inside it."""
    if isinstance(schema, list):
        for part in schema:
            yield from _parts(part)
    elif isinstance(schema, dict):
        yield schema
        yield from _parts([part for key in _BY_NAME for part in schema.get(key, {}).values()])
        yield from _parts([schema.get(key) for key in _DIRECTLY])


def parse_results(lines: Iterable[Line], schema: AnswerSchema | None) -> Iterator[Result]:
    results = map(parse_result, lines)
    return map(schema.applied, results) if schema else results
