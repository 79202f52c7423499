"""From results to columns."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, repeat
from typing import Any

from slackwater._shared.extras import require
from slackwater._shared.results.result import Result
from slackwater._shared.results.schema import AnswerSchema
from slackwater._shared.tables.cells import cell_text
from slackwater._shared.tables.kinds import Kind, as_kind, is_open, kind_of
from slackwater._shared.tables.stages import INCOMPLETE, EarlierErrors
from slackwater._shared.tables.table import Record, Table

log = logging.getLogger("slackwater")

_WHOLE = (None, "stop", "tool_calls", "function_call", "eos_token", "stop_sequence")
_PER_TOKEN = ("logprobs", "prompt_logprobs", "token_ids")


class AnswerColumns:
    """A schema's fields, or else `answer` or `embedding`; what else was asked for; and `error`.

    `sample` is a result, by choice one that succeeded, and shows what else was asked for. If it has
    its prompt, there is a column of those too. With `shares_errors`, new errors join those in the
    table's own column.
    """

    def __init__(
        self,
        table: Table,
        endpoint: str,
        schema: AnswerSchema | None = None,
        *,
        sample: Result | None = None,
        shares_errors: bool = False,
    ) -> None:
        self._schema, taken = schema, table.columns
        shared = EarlierErrors(taken).column if shares_errors else None
        self._earlier_errors: Iterable[str] = (
            (cell_text(row.get(shared)) for row in table.rows([shared])) if shared else repeat("")
        )
        self._embeds = endpoint.endswith("/embeddings")
        self._kind: Kind = ["float32"] if self._embeds else "string"
        self._is_open = False
        if schema:
            self._kind = kind_of(described := schema.of_values(), described)
            self._is_open = is_open(described) and isinstance(self._kind, dict)
        single = "embedding" if self._embeds else "answer"
        fields = self._kind if isinstance(self._kind, dict) else {single: self._kind}
        self._extras = list(self._extra_cells(sample)) if sample and not sample.error else []
        self._has_prompts = bool(sample and sample.prompt is not None)
        self.failed = 0
        """How many of the rows so far have no answer."""
        self.kinds: dict[str, Kind] = {}
        if self._has_prompts:
            self.kinds[unused_name("prompt", [*taken, *fields])] = "string"
        for name, kind in [*fields.items(), *zip(self._extras, repeat("string"))]:
            self.kinds[unused_name(name, [*taken, *self.kinds])] = kind
        self.kinds[shared or unused_name("error", [*taken, *self.kinds])] = "string"

    def rows(self, results: Iterable[Result]) -> Iterator[Record]:
        for result, earlier in zip(results, self._earlier_errors, strict=False):
            cells: list[Any] = [None] * (len(self.kinds) - 1 - self._has_prompts)
            error = str(result.error) or result.error.code if result.error else None
            try:
                if not result.error:
                    extras = self._extra_cells(result)
                    cells = [*self._cells(result), *map(extras.get, self._extras)]
                    error = shortfall(result, [n for n in extras if n not in self._extras])
            except (ValueError, OverflowError) as fault:
                error = f"The answer does not fit in a table: {fault}"
            self.failed += bool(result.error or (error and not error.startswith(INCOMPLETE)))
            errors = "\n".join(dict.fromkeys(filter(None, [error, earlier])))
            prompt = [result.prompt] * self._has_prompts
            yield dict(zip(self.kinds, [*prompt, *cells, errors or None], strict=True))

    def _cells(self, result: Result) -> list[Any]:
        if self._embeds:
            return [only_vector(result)]
        value = self._schema.values(result.parsed) if self._schema else answer_text(result)
        if isinstance(self._kind, dict):
            return list(as_kind(value or {}, self._kind).values())
        return [as_kind(value, self._kind)]

    def _extra_cells(self, result: Result) -> dict[str, str]:
        choices = (result.body or {}).get("choices") or [{"logprobs": result.logprobs}]
        extras = {}
        if self._schema and (self._is_open or len(choices) > 1 or result.tool_calls):
            extras["answer"] = answer_text(result) or ""
        for name in _PER_TOKEN:
            values = [choice.get(name) or (result.body or {}).get(name) for choice in choices]
            if any(values):
                extras[name] = json.dumps(values if len(values) > 1 else values[0])
        return extras


def unused_name(name: str, taken: Sequence[str]) -> str:
    """A user's column is never overwritten."""
    if name not in taken:
        return name
    free = next(f"{name}_{n}" for n in count(2) if f"{name}_{n}" not in taken)
    log.warning("There is a column %r already, so the new one is %r.", name, free)
    return free


def answer_text(result: Result) -> str | None:
    """Whatever is more than one text is given as JSON."""
    choices = (result.body or {}).get("choices") or ()
    messages = [choice.get("message") or {} for choice in choices]
    value: Any = result.choices or result.body
    if len(messages) > 1 and any(message.get("tool_calls") for message in messages):
        value = messages
    elif result.tool_calls and (result.text or "").strip():
        value = {"content": result.text, "tool_calls": result.tool_calls}
    elif result.tool_calls:
        value = result.tool_calls
    elif result.choices is not None and len(result.choices) <= 1:
        return result.text
    return json.dumps(value, ensure_ascii=False)


def shortfall(result: Result, without_column: Sequence[str] = ()) -> str | None:
    """In what way the row holds less than its request asked for, if it does."""
    if result.finish_reason == "length":
        cause = "it was cut short at its token limit. Retry with a larger max_tokens."
    elif result.finish_reason not in _WHOLE:
        cause = f"the engine cut it short, with the reason {result.finish_reason!r}."
    elif result.lacks:
        cause = f"the engine left out {result.lacks}."
    elif result.choices is not None and not (all(result.choices) or result.tool_calls):
        cause = "it is empty."
    elif without_column:
        cause = f"the table has no column for its {without_column[0]}. results() has all of it."
    else:
        return None
    return INCOMPLETE + cause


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
