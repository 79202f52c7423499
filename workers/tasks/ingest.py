"""The first step: validate a whole file, and give its batch a normalised copy and an index."""

import io
import logging
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing

import orjson
from sqlalchemy.orm import Session

from app.batches import steps
from app.batches.repository import get_batch
from app.batches.service import end
from app.batches.tidying import delete_some_requests
from app.files.models import File
from app.infra.db import now
from app.infra.services import Services
from app.inputs import reading
from app.inputs.reading import Problem, ProblemList, StraySettings
from app.ledger import requests
from app.ledger.leases import LeaseLost
from app.ledger.lifecycle import Status
from app.ledger.models import BYTES_PER_TOKEN, Batch, Lane, State, input_folder
from app.ledger.results import PAGE_ROWS, read_inputs
from slackwater._reading.problems import Refusal
from workers.tasks.catalogue import Catalogue
from workers.tasks.reconcile import wake_dispatchers, wake_validations

log = logging.getLogger(__name__)


def ingest(services: Services, batch_id: str, stopping: Callable[[], bool]) -> None:
    if step := steps.begin(services, batch_id, [Status.VALIDATING], stopping):
        step.run(_validate)
        # Those that were turned away for want of room need not wait for the reconciler.
        wake_validations(services, step.batch.tenant)


def _validate(step: steps.Step) -> None:
    services, catalogue = step.services, Catalogue(step.services, step.batch)
    index = _Index(step) if catalogue.models.names else None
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
        index.start_batch(source.extra_bytes)
        wake_dispatchers(services)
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
                limits=services.settings.limits,
                scratch=services.settings.data_dir,
                on_progress=self._check,
            )
            if not isinstance(stream, _Leftovers):
                self.extra_bytes = max(0, self._unpacked_bytes - stream.seek(0, io.SEEK_END))

    def _check(self, unpacked_bytes: int) -> None:
        self._step.check()
        self._unpacked_bytes, room = unpacked_bytes, self._step.batch.max_unpacked_bytes
        if room is not None and unpacked_bytes > room:
            message = (
                f"Unpacked, the file is larger than the {room:,} bytes left in the key's quota."
            )
            raise Refusal("quota_exceeded", message)


def _open_input(services: Services, batch: Batch) -> "io.BufferedReader | _Leftovers":
    with services.db.read() as session:
        if batch.retry_of is None:
            return services.storage.open(session.get_one(File, batch.input_file_id).key)
        source = get_batch(session, batch.tenant, batch.retry_of)
    return _Leftovers(services, source, batch.retry_truncated)


class _Leftovers:
    """The requests that an earlier batch failed, as a file."""

    def __init__(self, services: Services, source: Batch, truncated: bool) -> None:
        states = [State.FAILED, State.TRUNCATED] if truncated else [State.FAILED]
        self._pages = read_inputs(services, source, states)
        self._page = io.BytesIO()

    def read(self, size: int, /) -> bytes:
        if chunk := self._page.read(size):
            return chunk
        self._page = io.BytesIO(b"".join(row.line for row in next(self._pages, ())))
        return self._page.read(size)

    def close(self) -> None:
        self._page.close()


class _Index:
    """Writes the copy and the rows as the file is read. Nothing counts until `start_batch`."""

    def __init__(self, step: steps.Step) -> None:
        self._step, self._number = step, step.batch.number
        if step.batch.step_token > 1:
            self._discard_earlier_attempt()
        # A key of its own, so that a worker that has lost the lease cannot overwrite it.
        self._key = f"{input_folder(step.batch.id)}/{step.batch.step_token}"
        self._copy = step.services.storage.writer(self._key)
        self._lanes: dict[str | None, int] = {}
        self._counts: Counter[int] = Counter()
        self._rows: list[requests.NewRequest] = []
        self._strays = StraySettings()
        self._total = 0

    def add(self, request: reading.Request) -> None:
        line = b'{"custom_id":%b,"method":"POST","url":"%b","body":%b}\n' % (
            orjson.dumps(request.custom_id),
            request.endpoint.encode(),
            request.body_json,
        )
        lane = self._lanes.setdefault(request.model, len(self._lanes))
        self._rows.append(
            requests.NewRequest(self._number, self._total, lane, self._copy.size, len(line))
        )
        self._copy.write(line)
        self._counts[lane] += 1
        self._strays.add(request.line, request.stray_settings)
        self._total += 1
        if len(self._rows) == PAGE_ROWS:
            with self._step.write() as (session, _):
                self._save_rows(session)

    def start_batch(self, extra_bytes: int) -> None:
        size = self._copy.finish()
        try:
            with self._step.write() as (session, batch):
                self._save_rows(session)
                session.add_all(
                    Lane(
                        batch_number=batch.number, number=n, model=model, unfinished=self._counts[n]
                    )
                    for model, n in self._lanes.items()
                )
                batch.models, batch.total = list(self._lanes), self._total
                batch.input_key, batch.estimated_tokens = self._key, size // BYTES_PER_TOKEN
                batch.extra_bytes, batch.input_warning = extra_bytes, self._strays.warning
                batch.move(Status.IN_PROGRESS, now(session))
        except LeaseLost:
            self._step.services.storage.delete(self._key)
            raise
        log.info("%s has started, with %d requests", batch.id, batch.total)

    def _save_rows(self, session: Session) -> None:
        requests.add(session, self._rows)
        self._rows = []

    def _discard_earlier_attempt(self) -> None:
        more = True
        while more:
            self._step.check()
            with self._step.write() as (session, batch):
                more = delete_some_requests(session, batch.number)
                if not more:
                    # While the batch is locked, so that it cannot be a successor's copy.
                    self._step.services.storage.delete_folder(input_folder(batch.id))
