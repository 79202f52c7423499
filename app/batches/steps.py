"""The lease under which one worker ingests or finalizes a batch."""

import logging
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from app.backends.models import LEASE_SECONDS
from app.batches import validations
from app.contract.live import take_turn
from app.infra.db import now
from app.infra.services import Services
from app.ledger.late_writes import discard_late_writes
from app.ledger.leases import LeaseLost
from app.ledger.lifecycle import Status
from app.ledger.models import Batch

log = logging.getLogger(__name__)

_LONGEST_BACKOFF = 60.0
# A cancel is noticed within this long. Looking only reads, and so is cheaper than renewing.
_LOOK_SECONDS = 0.5
_LOOKS_PER_RENEWAL = round(LEASE_SECONDS / 5 / _LOOK_SECONDS)

_LOCKED = select(Batch).where(Batch.id == bindparam("id")).with_for_update()
_STATE = select(Batch.status, Batch.step_expires_at, Batch.tenant).where(
    Batch.id == bindparam("id")
)


class Step:
    def __init__(self, services: Services, batch: Batch, stopping: Callable[[], bool]) -> None:
        self.services = services
        self.batch = batch
        """As it was when the step began."""
        self._stopping = stopping
        self._over = threading.Event()
        self._finished = False

    @contextmanager
    def write(self) -> Iterator[tuple[Session, Batch]]:
        """A transaction with the batch locked. Raises `LeaseLost` if the step has been ended."""
        with self.services.db.write() as session:
            batch = session.get_one(Batch, self.batch.number, with_for_update=True)
            if batch.step_token != self.batch.step_token:
                raise LeaseLost(f"{batch.id} has moved on")
            yield session, batch
        # A move to the next status ends the lease too.
        self._finished |= batch.step_token != self.batch.step_token

    def check(self) -> None:
        """Call it often: it raises `LeaseLost` once there is no point in going on."""
        if self._over.is_set() or self._stopping():
            raise LeaseLost(f"the step on {self.batch.id} has been stopped")

    def run(self, work: Callable[["Step"], None]) -> None:
        # In a thread, since unpacking or sorting can go on for long without a word.
        renewer = threading.Thread(target=self._renew, name="step-lease")
        renewer.start()
        failed = False
        try:
            work(self)
        except LeaseLost:
            pass
        except Exception:
            log.exception(
                "%s: %s failed, and will be tried again", self.batch.id, self.batch.status
            )
            failed = True
        finally:
            self._over.set()
            renewer.join()
        if self._finished:
            return
        try:
            with self.write() as (session, batch):
                batch.step_failures = batch.step_failures + 1 if failed else 0
                backoff = min(batch.step_failures**2, _LONGEST_BACKOFF)
                batch.step_expires_at = now(session) + backoff if failed else None
        except LeaseLost:
            discard_late_writes(self.services, self.batch.id)

    def _renew(self) -> None:
        token = select(Batch.step_token).where(Batch.number == self.batch.number)
        renewals = cycle([False] * (_LOOKS_PER_RENEWAL - 1) + [True])
        while not self._over.wait(_LOOK_SECONDS):
            try:
                if next(renewals):
                    with self.write() as (session, batch):
                        batch.step_expires_at = now(session) + LEASE_SECONDS
                else:
                    with self.services.db.read() as session:
                        if session.scalar(token) != self.batch.step_token:
                            self._over.set()
            except LeaseLost:
                self._over.set()
            except Exception as error:
                log.warning("%s: could not renew the lease: %s", self.batch.id, error)


def begin(
    services: Services, batch_id: str, statuses: Collection[Status], stopping: Callable[[], bool]
) -> Step | None:
    """None if the batch is past this step, another worker is at it, or it has to wait its turn."""
    # Wake-ups are often repeated, and looking first keeps those from the writers' lock.
    with services.db.read() as session:
        if not _may_begin(session, session.execute(_STATE, {"id": batch_id}).first(), statuses):
            return None
    with services.db.write() as session:
        if Status.VALIDATING in statuses:
            # Or several workers could each find room for one more of the same tenant's files.
            take_turn(session)
        batch = session.scalars(_LOCKED, {"id": batch_id}).one()
        if not _may_begin(session, batch, statuses):
            return None
        batch.step_token += 1
        batch.step_expires_at = now(session) + LEASE_SECONDS
    return Step(services, batch, stopping)


def _may_begin(session: Session, batch: Any, statuses: Collection[Status]) -> bool:
    if batch is None or batch.status not in statuses or (batch.step_expires_at or 0) > now(session):
        return False
    return batch.status != Status.VALIDATING or validations.has_room(session, batch.tenant)
