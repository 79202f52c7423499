"""A batch's answers as columns: a few beside their prompts, or all beside the uploaded table."""

import codecs
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import IO

from pydantic import BaseModel, TypeAdapter

from app.dashboard.uploads import open_upload
from app.files.models import File
from app.infra.services import Services
from app.ledger.models import Batch
from app.ledger.results import PAGE_ROWS, RequestRow, first_body, read_results
from slackwater._shared.results.result import Line, overlay, parse_result
from slackwater._shared.results.schema import AnswerSchema, parse_results
from slackwater._shared.tables.answers import AnswerColumns, answer_text, shortfall
from slackwater._shared.tables.cells import cell_text
from slackwater._shared.tables.fingerprint import METADATA_KEY, Fingerprint
from slackwater._shared.tables.saving import write_table

SHEET_KEY, ENCODING_KEY = "slackwater_sheet", "slackwater_encoding"
"""In a batch's metadata, these say how its table was read."""

_SAMPLES = 10
_CHARACTERS_SHOWN = 10_000


class SampleResult(BaseModel):
    custom_id: str
    prompt: str | None
    answer: dict[str, str]
    error: str | None
    failed: bool
    """An answer that was cut short has an `error`, but counts as answered."""
    result: str
    """Its line in the result file."""


def excerpt(text: str, length: int = _CHARACTERS_SHOWN) -> str:
    """JSON can spell half of a character, which a reply cannot hold."""
    return text[:length].encode(errors="replace").decode() + "…" * (len(text) > length)


def samples(services: Services, batch: Batch) -> list[SampleResult]:
    """Those that finished first, in the order of the file."""
    rows, _ = read_results(services, batch, "finished", 0, _SAMPLES, requests=True)
    return list(map(_sample, sorted(rows, key=attrgetter("index"))))


def _sample(row: RequestRow) -> SampleResult:
    # No schema is applied, since a tenant's own could keep this process busy for any time.
    result = parse_result(line := json.loads(row.line))
    text = result.text if result.error else answer_text(result)
    error = (str(result.error) or result.error.code) if result.error else shortfall(result)
    if vectors := result.embeddings:
        many = "A vector" if len(vectors) == 1 else f"{len(vectors):,} vectors"
        text, error = f"{many} of {len(vectors[0]):,} dimensions", None
    return SampleResult(
        custom_id=excerpt(result.custom_id, 80),
        prompt=row.prompt and excerpt(row.prompt),
        answer=_fields(excerpt(text)) if text else {},
        error=error and excerpt(error),
        failed=result.error is not None,
        result=excerpt(json.dumps(line, indent=2, ensure_ascii=False)),
    )


def _fields(text: str) -> dict[str, str]:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict) and fields:
            return {excerpt(name): excerpt(cell_text(cell)) for name, cell in fields.items()}
    return {"answer": text}


def write_joined(
    services: Services, lineage: Sequence[Batch], file: File, out: IO[bytes], suffix: str
) -> None:
    """Write the table with each row's latest outcome. `lineage` is a batch and then its retries."""
    first, metadata = lineage[0], lineage[0].user_metadata or {}
    sheet, encoding = metadata.get(SHEET_KEY), metadata.get(ENCODING_KEY)
    # Its owner may have written the metadata.
    sent = TypeAdapter(Fingerprint).validate_json(metadata[METADATA_KEY])
    table = sent.rows_sent(open_upload(services.storage, file, sheet=sheet, encoding=encoding))
    if cause := sent.mismatch(table):
        raise ValueError(cause)

    lines = _lines(services, first)
    for retry in lineage[1:]:
        lines = overlay(lines, _lines(services, retry))
    schema = AnswerSchema.in_body(first_body(services, first) or {})
    new = AnswerColumns(table, first.endpoint, schema, shares_errors=sent.shares_errors)
    if suffix == ".csv":
        # Without this mark, Excel takes the file to be in the machine's own code page.
        out.write(codecs.BOM_UTF8)
    write_table(new.kinds, new.rows(parse_results(lines, schema)), table, out, suffix)


def _lines(services: Services, batch: Batch) -> Iterator[Line]:
    start, has_more = 0, True
    while has_more:
        results, has_more = read_results(services, batch, "input", start, PAGE_ROWS)
        yield from (json.loads(result.line) for result in results)
        start += len(results)
