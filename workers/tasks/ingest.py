"""A batch's first task: validate its whole file, and give it a normalised copy and an index."""

import logging
from collections.abc import Callable
from contextlib import closing, nullcontext

from app.batches.indexing import Index
from app.batches.leases import BatchLease, acquire, to_ingest
from app.batches.repository import source_of
from app.batches.retries import RetryInput
from app.batches.service import end
from app.contract.live import live_contract
from app.files.models import File
from app.infra.broker import Task
from app.infra.services import Services
from app.inputs.reading import read_requests
from app.ledger.lifecycle import BatchStatus
from app.ledger.models import Batch
from slackwater._shared.reading import Readable
from slackwater._shared.reading.problems import InputProblem, ProblemList, Refusal
from workers.tasks.catalogue import Catalogue
from workers.tasks.reconcile import due_dispatchers

log = logging.getLogger(__name__)


def ingest(services: Services, batch_id: str, stopping: Callable[[], bool]) -> None:
    if lease := acquire(services, batch_id, [BatchStatus.VALIDATING], stopping):
        lease.run(_ingest)
        # One that was turned away for want of room need not wait for the reconciler.
        with services.db.read() as session:
            waiting = next(to_ingest(session, lease.batch.tenant), None)
        if waiting:
            services.broker.wake(Task.INGEST, waiting)


def _ingest(lease: BatchLease) -> None:
    services, catalogue = lease.services, Catalogue(lease.services, lease.batch)
    # The batch may have been accepted under a contract that this process has yet to poll.
    live_contract(services).refresh()
    # Even with no model known, a bad line is worth reporting at once.
    with closing(Index(lease)) if catalogue.names else nullcontext() as index:
        problems, extra_bytes = _read(lease, catalogue, index)
        if problems:
            with lease.write() as (session, batch):
                batch.problems, batch.problem_count = problems.as_errors(), problems.total
                end(session, batch, BatchStatus.FAILED)
            log.info("%s failed validation, with %d problems", batch.id, problems.total)
        elif index is None:
            with lease.write() as (_, batch):
                batch.awaits_models = True
        elif index.start(extra_bytes).unfinished:
            for wake_up in due_dispatchers(services):
                services.broker.wake(*wake_up)
        else:
            services.broker.wake(Task.FINALIZE, lease.batch.id)


def _read(lease: BatchLease, catalogue: Catalogue, index: Index | None) -> tuple[ProblemList, int]:
    """The file's problems, and by how much it grew when it was unpacked."""
    services, room = lease.services, lease.batch.max_unpacked_bytes
    problems, unpacked_bytes = ProblemList(), 0

    def on_progress(size: int) -> None:
        nonlocal unpacked_bytes
        lease.check()
        unpacked_bytes = size
        if room is not None and size > room:
            message = (
                f"Unpacked, the file is larger than the {room:,} bytes left in the key's quota."
            )
            raise Refusal("quota_exceeded", message)

    stream, stored_bytes = _open_input(services, lease.batch)
    items = read_requests(
        stream,
        endpoint=lease.batch.endpoint,
        models=catalogue if index else None,
        extra_fields=live_contract(services).current().requests.extra_fields,
        limits=services.settings.limits,
        scratch=services.settings.data_dir,
        on_progress=on_progress,
    )
    with closing(items):
        for item in items:
            lease.check()
            if isinstance(item, InputProblem):
                problems.add(item)
            elif index and not problems:
                index.add(item)
    return problems, 0 if stored_bytes is None else max(0, unpacked_bytes - stored_bytes)


def _open_input(services: Services, batch: Batch) -> tuple[Readable, int | None]:
    """With its size, if it is a stored file. Neither kind holds anything that must be closed."""
    with services.db.read() as session:
        if batch.retry_of is None:
            file = session.get_one(File, batch.input_file_id)
            return services.storage.open(file.key), file.bytes
        source = source_of(session, batch.retry_of)
    assert source, "a deleted batch keeps its requests until its retry has read them"
    return RetryInput(services, source, batch), None
