"""A batch's last task: give each unfinished request its line, and write the result files."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack

from app.batches.leases import BatchLease, acquire
from app.batches.service import end
from app.files.service import Draft
from app.infra.services import Services
from app.ledger import requests, segments
from app.ledger.lifecycle import CLOSING, BatchStatus
from app.ledger.models import State
from app.ledger.outcomes import Unanswered
from app.ledger.results import read_all

log = logging.getLogger(__name__)

_CANCELLED = Unanswered("batch_cancelled", "The batch was cancelled before this request finished.")
_EXPIRED = Unanswered("batch_expired", "The batch's window ended before this request finished.")
_FINISHED = State.SUCCEEDED, State.TRUNCATED, State.FAILED

# A live dispatcher hands its claims back within this. For a dead one, the reconciler calls again.
_CLAIMS_WAIT_SECONDS = 1.5


def finalize(services: Services, batch_id: str, stopping: Callable[[], bool]) -> None:
    if lease := acquire(services, batch_id, CLOSING, stopping):
        lease.run(_finalize)


def _finalize(lease: BatchLease) -> None:
    if not _claims_are_back(lease):
        return
    cancelled = lease.batch.status == BatchStatus.CANCELLING
    if lease.batch.unfinished:
        _fail_unfinished(lease, _CANCELLED if cancelled else _EXPIRED)
    if cancelled:
        _write_files(lease, BatchStatus.CANCELLED)
    else:
        _write_files(lease, BatchStatus.EXPIRED if lease.batch.timed_out else BatchStatus.COMPLETED)


def _claims_are_back(lease: BatchLease) -> bool:
    """Until they are, a dispatcher may hold answers that it has not saved."""
    deadline = time.monotonic() + _CLAIMS_WAIT_SECONDS
    while time.monotonic() < deadline:
        with lease.services.db.read() as session:
            if not requests.any_claimed(session, lease.batch.number):
                return True
        lease.check()
        time.sleep(0.05)
    return False


def _fail_unfinished(lease: BatchLease, outcome: Unanswered) -> None:
    for page in read_all(lease.services, lease.batch, [State.PENDING]):
        lease.check()
        results = [segments.NewResult.of(row, outcome) for row in page]
        segments.store(lease.services, lease.batch.id, results)
        with lease.write() as (session, batch):
            segments.record(session, batch, results)
            batch.not_run += len(results)


def _write_files(lease: BatchLease, status: BatchStatus) -> None:
    services, batch = lease.services, lease.batch
    with services.db.read() as session:
        size = requests.result_bytes(session, batch.number)
    with ExitStack() as stack:
        drafts: dict[str, Draft] = {}
        written = 0
        for page in read_all(services, batch, _FINISHED, requests=False, results=True):
            lease.check()
            written += len(page)
            for row in page:
                kind = "error" if row.state == State.FAILED else "output"
                if kind not in drafts:
                    drafts[kind] = stack.enter_context(Draft(services, batch.tenant, size))
                drafts[kind].write(row.line)
        if written != batch.total:
            raise RuntimeError(f"only {written} of {batch.total} requests have a result")
        for draft in drafts.values():
            draft.finish()

        with lease.write() as (session, batch):
            for kind, draft in drafts.items():
                name = f"{batch.id}_{kind}.jsonl"
                file = draft.publish(session, name, "batch_output", batch.output_seconds)
                setattr(batch, f"{kind}_file_id", file.id)
            end(session, batch, status)
    log.info("%s is %s: %d succeeded, %d failed", batch.id, status, batch.completed, batch.failed)
