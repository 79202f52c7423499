"""The shape that answers are asked to have: a pydantic class, or a JSON Schema."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from slackwater._lines import Line
from slackwater._result import Result, parse_result
from slackwater._status import Problem

if TYPE_CHECKING:
    from pydantic import BaseModel


@dataclass(frozen=True)
class AnswerSchema:
    json_schema: dict[str, Any]
    model: "type[BaseModel] | None" = None

    @classmethod
    def of(cls, given: Any) -> "AnswerSchema":
        """From a class, a schema, or a schema inside OpenAI's `response_format`."""
        if isinstance(given, type) and hasattr(given, "model_json_schema"):
            return cls(given.model_json_schema(), given)
        if not isinstance(given, Mapping):
            raise TypeError(f"response_format takes a pydantic class or a dict, not {given!r:.80}.")
        import jsonschema

        wrapped = given.get("json_schema", given)
        schema = dict(wrapped.get("schema", wrapped))
        try:
            jsonschema.validators.validator_for(schema).check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ValueError(f"The schema is wrong at {error.json_path}: {error.message}") from None
        return cls(schema)

    @classmethod
    def in_body(cls, body: Mapping[str, Any]) -> "AnswerSchema | None":
        text = body.get("text")
        given = text.get("format") if isinstance(text, Mapping) else body.get("response_format")
        asks = isinstance(given, Mapping) and given.get("type") == "json_schema"
        return cls.of(given) if asks else None

    def request_fields(self, endpoint: str) -> dict[str, Any]:
        name = re.sub(r"[^\w-]", "_", self.json_schema.get("title") or "answer", flags=re.ASCII)
        described = {"name": name[:64], "schema": self.json_schema}
        if endpoint.endswith("/responses"):
            return {"text": {"format": {"type": "json_schema", **described}}}
        return {"response_format": {"type": "json_schema", "json_schema": described}}

    def applied(self, result: Result) -> Result:
        """With `parsed`, or else with the reason as its `error`."""
        if result.error:
            return result
        try:
            return replace(result, parsed=self._parse(result.text or ""))
        except (ValueError, RecursionError) as error:
            if result.finish_reason == "length":
                message = "The answer ran into its token limit. Retry with a larger max_tokens."
                return replace(result, error=Problem("truncated", message))
            message = f"The answer does not match the schema: {_first_fault(error)}"
            return replace(result, error=Problem("invalid_answer", message))

    def values(self, parsed: Any) -> Any:
        """As plain JSON values, so that a table is the same with the class and without it."""
        if self.model:
            return parsed.model_dump(mode="json", by_alias=True)
        if not isinstance(parsed, dict):
            return parsed
        fields = self.json_schema.get("properties", {}).items()
        defaults = {name: part.get("default") for name, part in fields if isinstance(part, dict)}
        return defaults | parsed

    def of_values(self) -> dict[str, Any]:
        return (
            self.model.model_json_schema(mode="serialization") if self.model else self.json_schema
        )

    def __reduce__(self) -> tuple[type["AnswerSchema"], tuple[Any, ...]]:
        return type(self), (self.json_schema, self.model)

    def _parse(self, text: str) -> Any:
        if self.model:
            return self.model.model_validate_json(text)
        value = json.loads(text)
        if fault := next(self._validator.iter_errors(value), None):
            raise ValueError(f"{fault.json_path.removeprefix('$.')}: {fault.message:.200}")
        return value

    @cached_property
    def _validator(self) -> Any:
        import jsonschema
        import referencing

        # With an empty registry, a `$ref` to a URL is never fetched.
        checker = jsonschema.validators.validator_for(self.json_schema)
        return checker(self.json_schema, registry=referencing.Registry())


def parse_results(lines: Iterable[Line], schema: AnswerSchema | None) -> Iterator[Result]:
    results = map(parse_result, lines)
    return map(schema.applied, results) if schema else results


def _first_fault(error: Exception) -> str:
    if not hasattr(error, "errors"):
        return str(error)
    fault = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))
