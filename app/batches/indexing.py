"""Gives a batch its normalised copy, and a row for each request. Nothing counts until `start`."""

import logging
from collections import Counter

import orjson
from sqlalchemy.orm import Session

from app.batches.changes import Weights, weights_today
from app.batches.models import BatchModel
from app.batches.pruning import delete_some_requests
from app.batches.reuse import reuse_answers
from app.batches.steps import Step
from app.infra.db import now
from app.inputs import reading
from app.inputs.check.prompts import max_output_of
from app.inputs.prefixes import PrefixOrder
from app.ledger import requests
from app.ledger.leases import LeaseLost
from app.ledger.lifecycle import Status
from app.ledger.models import BYTES_PER_TOKEN, Batch, Lane, input_folder, results_folder
from app.ledger.results import PAGE_ROWS

log = logging.getLogger(__name__)


class Index:
    def __init__(self, step: Step) -> None:
        self._step, self._number = step, step.batch.number
        if step.batch.step_token > 1:
            self._discard_earlier_attempt()
        # A key of its own, so that a worker that has lost the lease cannot overwrite it.
        self._key = f"{input_folder(step.batch.id)}/{step.batch.step_token}"
        self._copy = step.services.storage.writer(self._key)
        self._order = PrefixOrder() if step.batch.group_prefixes else None
        self._lanes: dict[str | None, int] = {}
        self._counts: Counter[int] = Counter()
        self._rows: list[requests.NewRequest] = []
        self._models: dict[str, str | None] = {}
        self._total = 0
        self._max_output: int | None = 0

    def add(self, request: reading.Request) -> None:
        line = b'{"custom_id":%b,"method":"POST","url":"%b","body":%b}\n' % (
            orjson.dumps(request.custom_id),
            request.endpoint.encode(),
            request.body_json,
        )
        lane = self._lanes.setdefault(request.model, len(self._lanes))
        place = self._total, lane, self._copy.size, len(line)
        if self._order:
            self._order.add(request.body, *place)
        else:
            self._add_row(requests.NewRequest(self._number, *place))
        self._copy.write(line)
        self._counts[lane] += 1
        self._models[request.asked_model] = request.model
        self._total += 1
        if self._max_output is not None:
            limit = max_output_of(request.endpoint, request.body)
            self._max_output = None if limit is None else min(self._max_output + limit, 2**62)

    def start(self, extra_bytes: int) -> Batch:
        size = self._copy.finish()
        try:
            for position, (index, lane, offset, length) in enumerate(self._order or ()):
                self._add_row(
                    requests.NewRequest(self._number, position, lane, offset, length, index)
                )
            batch, weights = self._step.batch, Weights({}, {})
            if batch.reuse_from or batch.name:
                weights = weights_today(self._step.services, batch)
            reused, truncated = self._reuse(weights) if batch.reuse_from else (0, 0)
            with self._step.write() as (session, batch):
                self._save_rows(session)
                if batch.name:
                    self._save_models(session, weights)
                session.add_all(
                    Lane(
                        batch_number=batch.number, number=n, model=model, unfinished=self._counts[n]
                    )
                    for model, n in self._lanes.items()
                )
                batch.models, batch.total = list(self._lanes), self._total
                batch.completed, batch.reused, batch.truncated = reused, reused, truncated
                batch.input_key, batch.estimated_tokens = self._key, size // BYTES_PER_TOKEN
                batch.extra_bytes, batch.max_output_tokens = extra_bytes, self._max_output
                batch.move(Status.IN_PROGRESS, moment := now(session))
                if not batch.unfinished:
                    batch.move(Status.FINALIZING, moment)
        except LeaseLost:
            self._step.services.storage.delete(self._key)
            raise
        log.info("%s has started, with %d requests", batch.id, batch.total)
        return batch

    def close(self) -> None:
        if self._order:
            self._order.close()

    def _reuse(self, weights: Weights) -> tuple[int, int]:
        """How many answers were taken over, and how many of those are truncated."""
        with self._step.write() as (session, _):
            self._save_rows(session)
        # A copy outside any session, since the batch must show no results until it starts.
        columns = {name: getattr(self._step.batch, name) for name in Batch.__table__.c.keys()}  # noqa: SIM118
        draft = Batch(**columns | {"total": self._total, "input_key": self._key})
        self._counts.subtract(reuse_answers(self._step, draft, weights.confirmed))
        return draft.completed, draft.truncated

    def _save_models(self, session: Session, weights: Weights) -> None:
        for asked, model in self._models.items():
            ids = sorted(weights.last_known.get(model or "", ()))
            session.add(
                BatchModel(batch_number=self._number, asked=asked, model=model, weights=ids)
            )

    def _add_row(self, row: requests.NewRequest) -> None:
        self._rows.append(row)
        if len(self._rows) == PAGE_ROWS:
            with self._step.write() as (session, _):
                self._save_rows(session)

    def _save_rows(self, session: Session) -> None:
        requests.add(session, self._rows)
        self._rows = []

    def _discard_earlier_attempt(self) -> None:
        more, storage = True, self._step.services.storage
        while more:
            self._step.check()
            with self._step.write() as (session, batch):
                more = delete_some_requests(session, batch.number)
                if not more:
                    # While the batch is locked, so that they cannot be a successor's.
                    storage.delete_folder(input_folder(batch.id))
                    storage.delete_folder(results_folder(batch.id))
