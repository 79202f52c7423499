"""From results to columns."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from slackwater._extras import require
from slackwater._result import Result
from slackwater._schema import AnswerSchema
from slackwater._tables.kinds import Kind, as_kind, kind_of
from slackwater._tables.table import Record

log = logging.getLogger("slackwater")


class AnswerColumns:
    """A schema's fields, or else `answer` or `embedding`; and last, `error`."""

    def __init__(self, endpoint: str, schema: AnswerSchema | None, taken: Sequence[str]) -> None:
        self._schema = schema
        self._embeds = endpoint.endswith("/embeddings")
        self._kind: Kind = ["float32"] if self._embeds else "string"
        if schema:
            self._kind = kind_of(described := schema.of_values(), described)
        single = "embedding" if self._embeds else "answer"
        fields = self._kind if isinstance(self._kind, dict) else {single: self._kind}
        self.failed = 0
        """How many of the rows so far have an error."""
        self.kinds: dict[str, Kind] = {}
        for name, kind in [*fields.items(), ("error", "string")]:
            self.kinds[_unused(name, [*taken, *self.kinds])] = kind

    def rows(self, results: Iterable[Result]) -> Iterator[Record]:
        blank = [None] * (len(self.kinds) - 1)
        for result in results:
            try:
                cells = (
                    [*blank, str(result.error)] if result.error else [*self._cells(result), None]
                )
            except (ValueError, OverflowError) as error:
                cells = [*blank, f"The answer does not fit in a table: {error}"]
            self.failed += cells[-1] is not None
            yield dict(zip(self.kinds, cells, strict=True))

    def _cells(self, result: Result) -> list[Any]:
        if self._embeds:
            return [only_vector(result)]
        value = self._schema.values(result.parsed) if self._schema else _text(result)
        if isinstance(self._kind, dict):
            return list(as_kind(value or {}, self._kind).values())
        return [as_kind(value, self._kind)]


def _unused(name: str, taken: Sequence[str]) -> str:
    """A user's column is never overwritten."""
    if name not in taken:
        return name
    free = next(f"{name}_{n}" for n in count(2) if f"{name}_{n}" not in taken)
    log.warning("There is a column %r already, so the new one is %r.", name, free)
    return free


def _text(result: Result) -> str | None:
    """Whatever is more than one text is given as JSON."""
    if result.choices is not None and len(result.choices) <= 1 and not result.tool_calls:
        return result.text
    return json.dumps(result.tool_calls or result.choices or result.body, ensure_ascii=False)


def only_vector(result: Result) -> list[float]:
    vectors = result.embeddings or []
    if len(vectors) != 1:
        raise ValueError(f"request {result.custom_id!r} has {len(vectors)} vectors, and not one")
    return vectors[0]


def to_matrix(results: Iterable[Result], total: int) -> tuple[Any, Any]:
    numpy = require("numpy")
    vectors, failed = numpy.empty((total, 0), "float32"), numpy.ones(total, bool)
    for index, result in enumerate(results):
        if not result.error:
            vector = only_vector(result)
            if not vectors.size:
                vectors = numpy.full((total, len(vector)), numpy.nan, "float32")
            if len(vector) != vectors.shape[1]:
                raise ValueError(f"The vector of {result.custom_id!r} has another length.")
            vectors[index], failed[index] = vector, False
    return vectors, failed
