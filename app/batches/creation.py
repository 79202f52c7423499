"""Making a batch, from a file or from what another batch left undone."""

import hashlib
import json
import threading
from contextlib import closing
from itertools import islice

from pydantic import BaseModel
from sqlalchemy.orm import Session

from app.access.audit import record
from app.access.caller import Caller
from app.batches.admission import admit, unpacking_room
from app.batches.repository import find_by_name, get_batch, keywords
from app.batches.schemas import CreateBatch, CreateOptions, RetryBatch
from app.batches.service import deadline_within
from app.contract.document import Contract
from app.contract.live import live_contract
from app.files.repository import find_repeat, get_file
from app.http.durations import window_seconds
from app.http.errors import Conflict, InvalidRequest
from app.infra.broker import Task
from app.infra.db import now
from app.infra.ids import new_id
from app.infra.services import Services
from app.inputs.reading import read_requests
from app.inputs.reading.endpoints import ENDPOINTS, require_endpoint
from app.inputs.reading.envelope import RequestLine
from app.ledger.lifecycle import ACTIVE, ENDED, BatchStatus
from app.ledger.models import BYTES_PER_TOKEN, Batch

# Validation reports only so many problems, so a later line changes nothing that the user sees.
_FIRST_LINES = 100
# A first line may be as large as any request, and is parsed in the API's own memory.
_peeks = threading.BoundedSemaphore(2)


def create(services: Services, caller: Caller, wanted: CreateBatch, key: str | None) -> Batch:
    fingerprint = _fingerprint(wanted)
    with services.db.read() as session:
        # Before the file is looked for, which may have been deleted since the first time.
        if earlier := find_repeat(session, Batch, caller.tenant, key, fingerprint=fingerprint):
            return earlier
        file = get_file(session, caller.tenant, wanted.input_file_id)
    if file.purpose != "batch":
        message = f"{file.id} has the purpose {file.purpose!r}. Upload it with purpose 'batch'."
        raise InvalidRequest(message, param="input_file_id")
    endpoint = require_endpoint(wanted.endpoint) or _first_endpoint(services, file.key)
    expiry, options = wanted.output_expires_after, wanted.slackwater or CreateOptions()
    contract = live_contract(services).current()

    with services.db.write() as session:
        get_file(session, caller.tenant, file.id, lock=True)
        if earlier := find_repeat(session, Batch, caller.tenant, key, fingerprint=fingerprint):
            return earlier
        source = options.reuse_from and get_batch(session, caller.tenant, options.reuse_from)
        if source and source.status in ACTIVE:
            # Or what it has yet to answer would run twice.
            raise Conflict(f"{source.id} is {source.status}. Wait for it to end, or cancel it.")
        batch = Batch(
            **options.model_dump(exclude={"replaces"}),
            keywords=keywords(options.name, file.filename),
            idempotency_key=key,
            fingerprint=fingerprint,
            endpoint=endpoint,
            input_file_id=file.id,
            estimated_tokens=file.bytes // BYTES_PER_TOKEN,
            max_unpacked_bytes=unpacking_room(session, caller, file.bytes),
            completion_window=wanted.completion_window,
            user_metadata=wanted.metadata,
            output_seconds=expiry.seconds if expiry else None,
        )
        _add(session, contract, caller, batch, options.replaces)
        if (deadline := (wanted.metadata or {}).get("deadline")) is not None:
            param = "metadata.deadline"
            batch.deadline_at = deadline_within(batch, deadline, batch.created_at, param=param)
        record(session, caller, "batch.create", batch.id)
    services.broker.wake(Task.INGEST, batch.id)
    return batch


def retry(
    services: Services, caller: Caller, batch_id: str, wanted: RetryBatch, key: str | None
) -> Batch:
    fingerprint = _fingerprint(wanted, batch_id)
    contract = live_contract(services).current()
    with services.db.write() as session:
        source = get_batch(session, caller.tenant, batch_id, lock=True)
        if earlier := find_repeat(session, Batch, caller.tenant, key, fingerprint=fingerprint):
            return earlier
        if wanted.max_tokens and not source.endpoint.endswith(("/completions", "/responses")):
            raise InvalidRequest(f"{source.endpoint} generates no tokens.", param="max_tokens")
        truncated = wanted.truncated or wanted.max_tokens is not None
        count = _count_to_retry(source, truncated)
        batch = Batch(
            name=wanted.name,
            keywords=keywords(wanted.name, source.keywords),
            idempotency_key=key,
            fingerprint=fingerprint,
            estimated_tokens=source.estimated_tokens * count // source.total,
            completion_window=wanted.completion_window or source.completion_window,
            retry_of=source.id,
            retry_truncated=truncated,
            retry_max_tokens=wanted.max_tokens,
            endpoint=source.endpoint,
            input_file_id=source.input_file_id,
            user_metadata=source.user_metadata,
            output_seconds=source.output_seconds,
            group_prefixes=source.group_prefixes,
            validate_answers=source.validate_answers,
        )
        _add(session, contract, caller, batch, wanted.replaces)
        if source.deadline_at and batch.created_at < source.deadline_at <= batch.expires_at:
            batch.deadline_at = source.deadline_at
        record(session, caller, "batch.retry", batch.id)
    services.broker.wake(Task.INGEST, batch.id)
    return batch


def _count_to_retry(source: Batch, truncated: bool) -> int:
    if source.status not in ENDED:
        raise Conflict(f"The batch is {source.status}. Wait for it to end, or cancel it.")
    if not source.total:
        message = "The batch never started. Create a new one from its file."
        raise Conflict(message, code="nothing_to_retry")
    count = source.failed + (source.truncated if truncated else 0)
    if not count:
        raise Conflict("No request of this batch needs a retry.", code="nothing_to_retry")
    if source.input_key is None:
        message = "The batch's requests were deleted along with its input file."
        raise Conflict(message, code="input_deleted")
    return count


def _add(
    session: Session, contract: Contract, caller: Caller, batch: Batch, replaces: str | None
) -> None:
    window = window_seconds(batch.completion_window)
    if batch.name and (namesake := find_by_name(session, caller.tenant, batch.name)):
        if not _gives_up_its_name(namesake, replaces):
            raise Conflict(f"{namesake.id} already has the name {batch.name!r}.", code="name_taken")
        namesake.name = None
        session.flush()
    admit(session, contract, caller, batch)
    batch.id = new_id("batch_")
    batch.tenant = caller.tenant
    batch.allowed_models = None if caller.models is None else list(caller.models)
    batch.created_at = now(session)
    batch.expires_at = batch.created_at + window
    session.add(batch)


def _gives_up_its_name(batch: Batch, replaces: str | None) -> bool:
    """One that was cancelled, or that ended before it started, will never have all its answers."""
    cancelled = batch.status in (BatchStatus.CANCELLING, BatchStatus.CANCELLED)
    return cancelled or (batch.status in ENDED and (batch.id == replaces or not batch.total))


def _fingerprint(wanted: BaseModel, *context: str) -> str:
    text = json.dumps([wanted.model_dump(), *context], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _first_endpoint(services: Services, key: str) -> str:
    """That of the first good request. If none comes soon any will do, since validation fails."""
    settings, limits = services.settings, services.settings.limits

    def give_up(unpacked_bytes: int) -> None:
        if unpacked_bytes > 2 * limits.max_line_bytes:
            message = "The file does not begin with a request. Name the batch's endpoint."
            raise InvalidRequest(message, param="endpoint")

    with _peeks, services.storage.open(key) as stream:
        items = read_requests(stream, limits=limits, scratch=settings.data_dir, on_progress=give_up)
        with closing(items):
            good = (item for item in islice(items, _FIRST_LINES) if isinstance(item, RequestLine))
            return next((request.endpoint for request in good), ENDPOINTS[0])
