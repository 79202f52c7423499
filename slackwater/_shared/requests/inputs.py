"""What a batch is made from: requests or a table, and what is added to each."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, Any, cast

from slackwater._shared.requests.fields import TOKEN_LIMITS
from slackwater._shared.requests.identity import Digest
from slackwater._shared.requests.keywords import check_keywords
from slackwater._shared.requests.rows import Encoder, Row, Skipped, Write, rewrite_file, write_rows
from slackwater._shared.requests.source import Source, filename, is_file, open_file
from slackwater._shared.results.schema import AnswerSchema
from slackwater._shared.tables.fingerprint import METADATA_KEY, Fingerprint
from slackwater._shared.tables.prompts import Prompt, columns_used, placeholders, request_of
from slackwater._shared.tables.stages import EarlierErrors
from slackwater._shared.tables.table import Record, Table


@dataclass(frozen=True, slots=True)
class Template:
    """All that makes a request of a row. A job keeps it, for `rerun`."""

    params: Mapping[str, Any]
    endpoint: str | None = None
    schema: AnswerSchema | None = None
    prompt: Prompt | None = None
    """Set for a table, as is `system`."""
    system: str | None = None
    raised_limit: int | None = None
    """The `max_tokens` of a retry, which holds for later runs too."""

    @classmethod
    def of(cls, options: Mapping[str, Any], prompt: Prompt | None = None) -> "Template":
        return cls({}).changed(options, prompt)

    def changed(self, options: Mapping[str, Any], prompt: Prompt | None) -> "Template":
        params, prompt = dict(options), self.prompt if prompt is None else prompt
        endpoint = params.pop("endpoint", None) or self.endpoint
        system = None if prompt is None else params.pop("system", self.system)
        if not params.get("model"):
            params.pop("model", None)
        check_keywords(params)
        params, schema = {**self.params, **params}, self.schema
        if "response_format" in options:
            given, schema = params["response_format"], None
            # With requests, OpenAI's own dict goes to the engine as it is, and nothing is parsed.
            if isinstance(given, type) or (prompt is not None and _is_schema(given)):
                schema = AnswerSchema.of(params.pop("response_format"))
        sets_limit = any(name in options for names in TOKEN_LIMITS.values() for name in names)
        raised_limit = None if sets_limit else self.raised_limit
        return Template(params, endpoint, schema, prompt, system, raised_limit)


@dataclass(frozen=True, slots=True)
class RequestFile:
    """It can be read again, for an upload may break."""

    file: IO[bytes]
    name: str
    metadata: dict[str, str]
    is_ours: bool
    """Whether the SDK wrote it, as opposed to passing a user's file on."""


@contextmanager
def request_file(
    source: Source | Table, template: Template, first: int | None
) -> Iterator[RequestFile]:
    """A file goes to the service as it is, unless there is something to change in it."""
    if first is not None and first < 1:
        raise ValueError(f"first must be 1 or more, not {first}.")
    name = "requests.jsonl" if isinstance(source, Table) else filename(source)
    if is_file(source) and not (
        template.params or template.schema or template.raised_limit or first
    ):
        with open_file(source) as file:
            yield RequestFile(file, name, {}, is_ours=False)
        return
    with tempfile.TemporaryFile() as lines:
        metadata = write_requests(source, template, first, lines.write)
        lines.seek(0)
        yield RequestFile(lines, name, metadata, is_ours=True)


def write_requests(
    source: Source | Table, template: Template, first: int | None, write: Write
) -> dict[str, str]:
    """Returns the metadata that the batch needs."""
    encoder = Encoder(
        template.endpoint, template.params, template.schema, template.system, template.raised_limit
    )
    if isinstance(source, Table):
        return {METADATA_KEY: str(_write_table(source, template, first, write, encoder))}
    if is_file(source):
        with open_file(source) as file:
            rewrite_file(file, write, encoder, first)
    else:
        write_rows(islice(cast("Iterable[Row]", source), first), write, encoder)
    return {}


def _write_table(
    table: Table, template: Template, first: int | None, write: Write, encoder: Encoder
) -> Fingerprint:
    prompt = cast("Prompt", template.prompt)
    if isinstance(prompt, str):
        table = table.having(placeholders(prompt))
    errors, used = EarlierErrors(table.columns), columns_used(table, prompt, template.system)
    if errors.column and errors.column not in used:
        used = [*used, errors.column]
    fingerprint = Fingerprint.start(table, used, by_text=isinstance(prompt, str), head=bool(first))
    names, digest = fingerprint.names(table), Digest()

    def requests(rows: Iterable[Record]) -> Iterator[Row | Skipped]:
        for row in rows:
            yield request_of(row, fingerprint.rows, prompt, errors, template.endpoint)
            # Only now, since a function may change an object in a cell, as by loading an image.
            digest.add(fingerprint.identity(row, names))
            fingerprint.rows += 1

    # Any cell may be the blank that shows an error to be ours.
    rows = (table.head(first) if first else table).rows(table.columns if errors.column else names)
    write_rows(requests(rows), write, encoder)
    return replace(fingerprint, sha256=str(digest)[:32], shares_errors=errors.is_ours)


def _is_schema(given: Any) -> bool:
    kind = given.get("type") if isinstance(given, Mapping) else None
    return given is not None and kind not in ("text", "json_object", "structural_tag")
