"""Whether a table has the rows of a batch that was not made from it, going by the requests."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from slackwater._shared.requests.identity import Digest, canonical
from slackwater._shared.requests.rows import body_of
from slackwater._shared.tables.cells import cell_text
from slackwater._shared.tables.fingerprint import opaque
from slackwater._shared.tables.table import Table

_ADVICE = (
    "Pass the table as it was. If the prompts were built from its cells, use submit_table(), or "
    "join results() by custom_id yourself."
)


class _Column:
    """A summary of texts, in constant memory."""

    def __init__(self) -> None:
        self.in_order, self.in_any_order, self.length = Digest(), 0, 0

    def add(self, value: Any) -> None:
        self.in_order.add(text := cell_text(value, opaque))
        self.in_any_order += hash(text)
        self.length += 1


def mismatch(table: Table, requests: Iterable[Mapping[str, Any]], total: int) -> str | None:
    """None if a column holds what tells the requests apart: their ids, or their prompts."""
    columns = {name: _Column() for name in table.columns}
    rows = 0
    for row in table.rows(table.columns):
        rows += 1
        for name, column in columns.items():
            column.add(row.get(name))
    if rows != total:
        return f"This table has {rows:,} rows, and the batch has {total:,}."
    sent = _telling_parts(requests, total)
    in_order = {str(part.in_order) for part in sent}
    in_any_order = {part.in_any_order for part in sent}
    for name, column in columns.items():
        if column.in_any_order in in_any_order and str(column.in_order) not in in_order:
            return f"The cells in {name!r} are not in the same order as the requests. {_ADVICE}"
    if in_order.isdisjoint(str(column.in_order) for column in columns.values()):
        return f"No column of this table holds the batch's prompts or custom_ids. {_ADVICE}"
    return None


def _telling_parts(requests: Iterable[Mapping[str, Any]], total: int) -> list[_Column]:
    """A prompt tells requests apart only if all the rest is the same in each of them."""
    ids, only_numbered = _Column(), True
    prompts: defaultdict[str, _Column] = defaultdict(_Column)
    rests: dict[str, Any] = {}
    for index, request in enumerate(requests):
        ids.add(request["custom_id"])
        # These are the ids of rows that had none, and any table can be numbered so.
        only_numbered &= str(request["custom_id"]) == str(index)
        for place, prompt, rest in _splits(body_of(request)):
            if rests.setdefault(place, rest) == rest:
                prompts[place].add(prompt)
    parts = [*prompts.values(), *([] if only_numbered else [ids])]
    return [part for part in parts if part.length == total]


def _splits(body: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
    """Each way of taking the body as a prompt, with its place, and a digest of the rest."""
    for field in {"messages", "prompt", "input"} & body.keys():
        prompt = body[field]
        yield field, prompt, str(Digest(canonical({**body, field: None})))
        if isinstance(prompt, list) and prompt and isinstance(last := prompt[-1], dict):
            rest = {**body, field: [*prompt[:-1], last | {"content": None}]}
            yield f"last of {field}", last.get("content"), str(Digest(canonical(rest)))
