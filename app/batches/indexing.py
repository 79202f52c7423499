"""Gives a batch its normalised copy, and a row for each request. Nothing counts until `start`."""

import logging
from collections import Counter

import orjson

from app.batches.changes import Weights, weights_today
from app.batches.leases import BatchLease
from app.batches.reuse import reuse_answers
from app.infra.db import now
from app.inputs.check.prompts import max_output_of
from app.inputs.prefixes import PrefixOrder
from app.inputs.reading.envelope import RequestLine
from app.ledger import requests
from app.ledger.leases import LeaseLost
from app.ledger.lifecycle import BatchStatus
from app.ledger.models import BYTES_PER_TOKEN, Batch, BatchModel, Lane, input_folder, results_folder
from app.ledger.requests import NewRequest
from app.ledger.results import PAGE_ROWS

log = logging.getLogger(__name__)


class Index:
    def __init__(self, lease: BatchLease) -> None:
        self._lease, self._services, self._batch = lease, lease.services, lease.batch
        if self._batch.lease_token > 1:
            self._discard_earlier_attempt()
        # A key of its own, so that a worker that has lost the lease cannot overwrite it.
        self._key = f"{input_folder(self._batch.id)}/{self._batch.lease_token}"
        self._copy = self._services.storage.writer(self._key)
        self._order = PrefixOrder() if self._batch.group_prefixes else None
        self._lanes: dict[str | None, int] = {}
        self._unfinished: Counter[int] = Counter()
        self._rows: list[NewRequest] = []
        self._models: dict[str, str | None] = {}
        self._total = 0
        self._max_output: int | None = 0

    def add(self, request: RequestLine) -> None:
        line = b'{"custom_id":%b,"method":"POST","url":"%b","body":%b}\n' % (
            orjson.dumps(request.custom_id),
            request.endpoint.encode(),
            request.body_json,
        )
        lane = self._lanes.setdefault(request.model, len(self._lanes))
        row = NewRequest(self._batch.number, self._total, lane, self._copy.size, len(line))
        if self._order:
            self._order.add(request.body, row)
        else:
            self._add_row(row)
        self._copy.write(line)
        self._unfinished[lane] += 1
        self._models[request.asked_model] = request.model
        self._total += 1
        if self._max_output is not None:
            limit = max_output_of(request.endpoint, request.body)
            self._max_output = None if limit is None else min(self._max_output + limit, 2**62)

    def start(self, extra_bytes: int) -> Batch:
        self._copy.finish()
        try:
            for row in self._order or ():
                self._add_row(row)
            return self._start(extra_bytes)
        except LeaseLost:
            self._services.storage.delete(self._key)
            raise

    def close(self) -> None:
        if self._order:
            self._order.close()

    def _start(self, extra_bytes: int) -> Batch:
        # Reuse counts on the lease's own copy, since the batch must show nothing until it starts.
        draft, weights = self._batch, Weights({}, {})
        draft.total, draft.input_key = self._total, self._key
        if draft.reuse_from or draft.name:
            weights = weights_today(self._services, draft)
        if draft.reuse_from:
            self._save_rows()
            self._unfinished.subtract(reuse_answers(self._lease, weights.confirmed))
        with self._lease.write() as (session, batch):
            requests.add(session, self._rows)
            for asked, model in self._models.items() if batch.name else ():
                ids = sorted(weights.last_known.get(model or "", ()))
                session.add(
                    BatchModel(batch_number=batch.number, asked=asked, model=model, weights=ids)
                )
            for model, n in self._lanes.items():
                left = self._unfinished[n]
                session.add(Lane(batch_number=batch.number, number=n, model=model, unfinished=left))
            batch.models, batch.total, batch.input_key = list(self._lanes), self._total, self._key
            batch.completed = batch.reused = draft.completed
            batch.truncated = draft.truncated
            batch.estimated_tokens = self._copy.size // BYTES_PER_TOKEN
            batch.extra_bytes, batch.max_output_tokens = extra_bytes, self._max_output
            batch.move(BatchStatus.IN_PROGRESS, moment := now(session))
            if not batch.unfinished:
                batch.move(BatchStatus.FINALIZING, moment)
        log.info("%s has started, with %d requests", batch.id, batch.total)
        return batch

    def _add_row(self, row: NewRequest) -> None:
        self._rows.append(row)
        if len(self._rows) == PAGE_ROWS:
            self._save_rows()

    def _save_rows(self) -> None:
        with self._lease.write() as (session, _):
            requests.add(session, self._rows)
        self._rows = []

    def _discard_earlier_attempt(self) -> None:
        more = True
        while more:
            self._lease.check()
            with self._lease.write() as (session, batch):
                if not (more := requests.delete_some(session, batch.number)):
                    # While the batch is locked, so that they cannot be a successor's.
                    self._services.storage.delete_folder(input_folder(batch.id))
                    self._services.storage.delete_folder(results_folder(batch.id))
