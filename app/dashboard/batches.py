"""What the pages show of batches beyond the API's own objects."""

import tempfile
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from sqlalchemy import select, true
from sqlalchemy.orm import Session
from starlette.background import BackgroundTask

from app.access.audit import record
from app.access.auth import Authenticated
from app.batches.repository import Show, get_batch, lineage, list_batches, source_of
from app.batches.schemas import BatchObject
from app.batches.view import describe
from app.dashboard.answers import SampleResult, samples, write_joined
from app.dashboard.uploads import reading_tables
from app.files.models import Conversion, File
from app.files.schemas import FileObject
from app.http.dependencies import ServicesDep
from app.http.errors import ApiError, Conflict
from app.http.shapes import Cursor, Name, Page
from app.infra.db import NOW
from app.ledger.lifecycle import ENDED
from app.ledger.models import IS_KEPT, Batch
from slackwater._shared.tables.fingerprint import METADATA_KEY

router = APIRouter()

_PAGE_ROWS = 25
_PIECE_BYTES = 256 * 1024
_IS_THERE = File.expires_at > NOW


class Kept(BaseModel):
    """What is left of a batch, since its owner may delete each of its files."""

    file_ids: list[str]
    has_results: bool
    has_source: bool
    """Whether the batch that it is a retry of is still there."""
    table: FileObject | None


@router.get("/batches")
def search_batches(
    services: ServicesDep,
    caller: Authenticated,
    show: Show = "all",
    search: Cursor = "",
    after: Cursor = "",
) -> Page[BatchObject]:
    with services.db.read() as session:
        batches = list_batches(
            session, caller.tenant, after=after, limit=_PAGE_ROWS + 1, show=show, search=search
        )
        return Page[BatchObject].of(describe(services, session, batches), _PAGE_ROWS)


@router.get("/titles")
def titles(
    services: ServicesDep,
    caller: Authenticated,
    ids: Annotated[str, Query(max_length=8000, pattern=r"^[\w,]*$")] = "",
) -> dict[str, str]:
    """Each batch's name, or else that of its file."""
    query = (
        select(Batch.id, Batch.name, Batch.retry_of, File.filename, Conversion.table_id)
        .outerjoin(File, (File.id == Batch.input_file_id) & _IS_THERE)
        .outerjoin(Conversion, Conversion.file_id == Batch.input_file_id)
        .where(Batch.id.in_(ids.split(",")), IS_KEPT)
        .where(true() if caller.operator else Batch.tenant == caller.tenant)
    )
    found = {}
    with services.db.read() as session:
        for id, name, retry_of, filename, table_id in session.execute(query):
            if filename and not name:
                name = filename.removesuffix(".jsonl") if table_id else filename
                name += " (retry)" if retry_of else ""
            found[id] = name or id
    return found


@router.get("/batches/{batch_id}")
def what_is_kept(batch_id: Name, services: ServicesDep, caller: Authenticated) -> Kept:
    with services.db.read() as session:
        batch = get_batch(session, caller.tenant, batch_id)
        own = batch.input_file_id, batch.output_file_id, batch.error_file_id
        source, table = source_of(session, batch.retry_of), _table_of(session, batch)
        return Kept(
            file_ids=list(session.scalars(select(File.id).where(File.id.in_(own), _IS_THERE))),
            has_results=not batch.results_deleted,
            has_source=source is not None and source.deleted_at is None,
            table=FileObject.of(table) if table else None,
        )


@router.get("/batches/{batch_id}/samples")
def sample_results(
    batch_id: Name, services: ServicesDep, caller: Authenticated
) -> list[SampleResult]:
    with services.db.write() as session:
        batch = get_batch(session, caller.tenant, batch_id)
        record(session, caller, "batch.results", batch.id)
    return [] if batch.results_deleted else samples(services, batch)


@router.get("/batches/{batch_id}/table")
def download_table(
    batch_id: Name,
    services: ServicesDep,
    caller: Authenticated,
    suffix: Literal["xlsx", "csv"] = "xlsx",
) -> StreamingResponse:
    """It is made for each download, so that no copy of the answers outlives their batch."""
    with services.db.write() as session:
        batch = get_batch(session, caller.tenant, batch_id)
        if (table := _table_of(session, batch)) is None:
            raise Conflict("This batch has no uploaded table, or that has been deleted.")
        batches = _with_retries(session, batch)
        record(session, caller, "batch.results", batch.id)
    with reading_tables(), ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryFile(dir=services.settings.data_dir))
        write_joined(services, batches, table, out, f".{suffix}")
        headers = {"Content-Length": str(out.tell()), "X-Content-Type-Options": "nosniff"}
        out.seek(0)
        return StreamingResponse(
            iter(partial(out.read, _PIECE_BYTES), b""),
            headers=headers,
            media_type="application/octet-stream",
            background=BackgroundTask(stack.pop_all().close),
        )


def _table_of(session: Session, batch: Batch) -> File | None:
    if METADATA_KEY not in (batch.user_metadata or {}):
        return None
    made = select(File).join(Conversion, Conversion.table_id == File.id)
    return session.scalar(made.where(Conversion.file_id == batch.input_file_id, _IS_THERE))


def _with_retries(session: Session, batch: Batch) -> list[Batch]:
    """The first batch, and then each retry up to this one. Together they have every row."""
    if batch.status not in ENDED or not batch.total:
        raise Conflict(f"The batch is {batch.status}, and has no table of answers.")
    batches = list(lineage(session, batch.id))[::-1]
    if batches[0].retry_of or any(earlier.results_deleted for earlier in batches):
        message = "Some of the table's answers were deleted, with a batch or a result file."
        raise ApiError(410, message, code="results_deleted")
    return batches
