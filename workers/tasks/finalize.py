"""The last step: give each unfinished request its line, and write the result files."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack

from app.batches import steps
from app.batches.service import end
from app.files.service import Draft
from app.infra.db import now
from app.infra.services import Services
from app.ledger import requests, segments
from app.ledger.lifecycle import CLOSING, Status
from app.ledger.models import Batch, State
from app.ledger.outcomes import Unanswered
from app.ledger.results import PAGE_ROWS, read_inputs, read_results

log = logging.getLogger(__name__)

_CANCELLED = Unanswered("batch_cancelled", "The batch was cancelled before this request finished.")
_EXPIRED = Unanswered("batch_expired", "The batch's window ended before this request finished.")

# A live dispatcher hands its claims back within this. For a dead one, the reconciler calls again.
_CLAIMS_WAIT_SECONDS = 1.5


def finalize(services: Services, batch_id: str, stopping: Callable[[], bool]) -> None:
    if step := steps.begin(services, batch_id, CLOSING, stopping):
        step.run(_finalize)


def _finalize(step: steps.Step) -> None:
    if not _claims_are_back(step):
        return
    cancelled = step.batch.status == Status.CANCELLING
    if step.batch.unfinished:
        _fail_unfinished(step, _CANCELLED if cancelled else _EXPIRED)
    if cancelled:
        _write_files(step, Status.CANCELLED)
    else:
        _write_files(step, Status.EXPIRED if step.batch.timed_out else Status.COMPLETED)


def _claims_are_back(step: steps.Step) -> bool:
    """Until they are, a dispatcher may hold answers that it has not saved."""
    deadline = time.monotonic() + _CLAIMS_WAIT_SECONDS
    while time.monotonic() < deadline:
        with step.services.db.read() as session:
            if not requests.any_claimed(session, step.batch.number):
                return True
        step.check()
        time.sleep(0.05)
    return False


def _fail_unfinished(step: steps.Step, outcome: Unanswered) -> None:
    for page in read_inputs(step.services, step.batch, [State.PENDING]):
        step.check()
        entries = [
            segments.Entry(
                row.position, row.lane, json.loads(row.line)["custom_id"], outcome, row.index
            )
            for row in page
        ]
        stored = segments.store(step.services.storage, step.batch.id, entries, backend=None)
        with step.write() as (session, batch):
            segments.record(session, batch, stored, now(session))
            batch.not_run += len(stored)


def _write_files(step: steps.Step, status: Status) -> None:
    services, total = step.services, step.batch.total
    with services.db.read() as session:
        size = requests.result_bytes(session, step.batch.number)
    with ExitStack() as stack:
        drafts: dict[str, Draft] = {}
        written = 0
        while written < total:
            step.check()
            results, _ = read_results(services, step.batch, "input", written, PAGE_ROWS)
            if not results:
                raise RuntimeError(f"request {written} has no result")
            written += len(results)
            for kind, failed in (("output", False), ("error", True)):
                if lines := b"".join(one.line for one in results if one.failed == failed):
                    if kind not in drafts:
                        drafts[kind] = stack.enter_context(Draft(services, step.batch.tenant, size))
                    drafts[kind].write(lines)
        for draft in drafts.values():
            draft.finish()

        with step.write() as (session, batch):
            ids = {
                kind: draft.publish(
                    session, f"{batch.id}_{kind}.jsonl", "batch_output", batch.output_seconds
                ).id
                for kind, draft in drafts.items()
            }
            batch.output_file_id, batch.error_file_id = ids.get("output"), ids.get("error")
            end(session, batch, status)
    _report(batch)


def _report(batch: Batch) -> None:
    log.info(
        "%s is %s: %d succeeded, %d failed", batch.id, batch.status, batch.completed, batch.failed
    )
