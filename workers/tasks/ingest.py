"""The first step: validate a whole file, and give its batch a normalised copy and an index."""

import io
import logging
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext

from app.batches import steps
from app.batches.indexing import Index
from app.batches.repository import source_of
from app.batches.retry_input import RetryInput
from app.batches.service import end
from app.contract.live import live_contract
from app.files.models import File
from app.infra.broker import Task
from app.infra.services import Services
from app.inputs import reading
from app.inputs.reading import Problem, ProblemList
from app.ledger.lifecycle import Status
from app.ledger.models import Batch
from slackwater._shared.reading.problems import Refusal
from workers.tasks.catalogue import Catalogue
from workers.tasks.reconcile import wake_dispatchers, wake_validations

log = logging.getLogger(__name__)


def ingest(services: Services, batch_id: str, stopping: Callable[[], bool]) -> None:
    if step := steps.begin(services, batch_id, [Status.VALIDATING], stopping):
        step.run(_validate)
        # Those that were turned away for want of room need not wait for the reconciler.
        wake_validations(services, step.batch.tenant)


def _validate(step: steps.Step) -> None:
    catalogue = Catalogue(step.services, step.batch)
    with closing(Index(step)) if catalogue.models.names else nullcontext() as index:
        _read(step, catalogue, index)


def _read(step: steps.Step, catalogue: Catalogue, index: Index | None) -> None:
    problems, source = ProblemList(), _Source(step)
    # Even with no model known, a bad line is worth reporting at once.
    with closing(source.read(catalogue if index else None)) as items:
        for item in items:
            step.check()
            if isinstance(item, Problem):
                problems.add(item)
            elif index and not problems:
                index.add(item)

    if problems:
        with step.write() as (session, batch):
            batch.problems, batch.problem_count = problems.as_errors(), problems.total
            end(session, batch, Status.FAILED)
        log.info("%s failed validation, with %d problems", batch.id, problems.total)
    elif index:
        if index.start(source.extra_bytes).unfinished:
            wake_dispatchers(step.services)
        else:
            step.services.broker.wake(Task.FINALIZE, step.batch.id)
    else:
        with step.write() as (_, batch):
            batch.awaits_models = True


class _Source:
    """A batch's requests, read for as long as the step lasts and its key's quotas allow."""

    def __init__(self, step: steps.Step) -> None:
        self._step = step
        self._unpacked_bytes = 0
        self.extra_bytes = 0
        """By how much the file grew when it was unpacked, once it has been read."""

    def read(self, models: Catalogue | None) -> Generator[reading.Request | Problem, None, None]:
        services, batch = self._step.services, self._step.batch
        with closing(_open_input(services, batch)) as stream:
            yield from reading.read_requests(
                stream,
                endpoint=batch.endpoint,
                models=models,
                extra_fields=live_contract(services).current().requests.extra_fields,
                limits=services.settings.limits,
                scratch=services.settings.data_dir,
                on_progress=self._check,
            )
            if not isinstance(stream, RetryInput):
                self.extra_bytes = max(0, self._unpacked_bytes - stream.seek(0, io.SEEK_END))

    def _check(self, unpacked_bytes: int) -> None:
        self._step.check()
        self._unpacked_bytes, room = unpacked_bytes, self._step.batch.max_unpacked_bytes
        if room is not None and unpacked_bytes > room:
            message = (
                f"Unpacked, the file is larger than the {room:,} bytes left in the key's quota."
            )
            raise Refusal("quota_exceeded", message)


def _open_input(services: Services, batch: Batch) -> io.BufferedReader | RetryInput:
    with services.db.read() as session:
        if batch.retry_of is None:
            return services.storage.open(session.get_one(File, batch.input_file_id).key)
        source = source_of(session, batch.retry_of)
    assert source, "a deleted batch keeps its requests until its retry has read them"
    return RetryInput(services, source, batch)
