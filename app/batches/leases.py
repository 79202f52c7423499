"""The lease under which one worker ingests or finalizes a batch, and which batches are due one.

No tenant gets all of the slots for ingest, however large its files.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import cycle

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from app.backends.models import LEASE_SECONDS, Worker
from app.backends.repository import served_models
from app.contract.live import take_turn
from app.infra.db import NOW, now
from app.infra.services import Services
from app.ledger.leases import LeaseLost
from app.ledger.lifecycle import CLOSING, BatchStatus
from app.ledger.models import Batch
from app.ledger.segments import discard_late_writes

log = logging.getLogger(__name__)

TENANT_SLOTS = 3
"""For each worker, so that two large files do not hold up their owner's small one."""

_LONGEST_BACKOFF_SECONDS = 60.0
# A cancel is noticed within this long. Looking only reads, and so is cheaper than renewing.
_LOOK_SECONDS = 0.5
_LOOKS_PER_RENEWAL = round(LEASE_SECONDS / 5 / _LOOK_SECONDS)

_IS_FREE = func.coalesce(Batch.lease_expires_at, 0) <= NOW
_VALIDATING = Batch.status == BatchStatus.VALIDATING
TO_FINALIZE = select(Batch.id).where(Batch.status.in_(CLOSING), _IS_FREE)


class BatchLease:
    def __init__(self, services: Services, batch: Batch, stopping: Callable[[], bool]) -> None:
        self.services = services
        self.batch = batch
        """A copy outside any session, as it was when the lease began."""
        self._stopping = stopping
        self._over = threading.Event()
        self._finished = False

    @contextmanager
    def write(self) -> Iterator[tuple[Session, Batch]]:
        """A transaction with the batch locked. Raises `LeaseLost` if the lease has ended."""
        with self.services.db.write() as session:
            batch = session.get_one(Batch, self.batch.number, with_for_update=True)
            if batch.lease_token != self.batch.lease_token:
                raise LeaseLost(f"{batch.id} has moved on")
            yield session, batch
        # A move to the next status ends the lease too.
        self._finished |= batch.lease_token != self.batch.lease_token

    def check(self) -> None:
        """Call it often: it raises `LeaseLost` once there is no point in going on."""
        if self._over.is_set() or self._stopping():
            raise LeaseLost(f"the work on {self.batch.id} has been stopped")

    def run(self, work: Callable[["BatchLease"], None]) -> None:
        # In a thread, since unpacking or sorting can go on for long without a word.
        renewer = threading.Thread(target=self._renew, name="batch-lease")
        renewer.start()
        failed, batch = False, self.batch
        try:
            work(self)
        except LeaseLost:
            pass
        except Exception:
            log.exception("%s: %s failed, and will be tried again", batch.id, batch.status)
            failed = True
        finally:
            self._over.set()
            renewer.join()
        if self._finished:
            return
        try:
            with self.write() as (session, batch):
                batch.lease_failures = batch.lease_failures + 1 if failed else 0
                backoff = min(batch.lease_failures**2, _LONGEST_BACKOFF_SECONDS)
                batch.lease_expires_at = now(session) + backoff if failed else None
        except LeaseLost:
            discard_late_writes(self.services, batch.id)

    def _renew(self) -> None:
        token = select(Batch.lease_token).where(Batch.number == self.batch.number)
        renewals = cycle([False] * (_LOOKS_PER_RENEWAL - 1) + [True])
        while not self._over.wait(_LOOK_SECONDS):
            try:
                if next(renewals):
                    with self.write() as (session, batch):
                        batch.lease_expires_at = now(session) + LEASE_SECONDS
                else:
                    with self.services.db.read() as session:
                        if session.scalar(token) != self.batch.lease_token:
                            self._over.set()
            except LeaseLost:
                self._over.set()
            except Exception as error:
                log.warning("%s: could not renew the lease: %s", self.batch.id, error)


def acquire(
    services: Services,
    batch_id: str,
    statuses: Collection[BatchStatus],
    stopping: Callable[[], bool],
) -> BatchLease | None:
    """None if the batch is past these statuses, another worker has it, or it must wait its turn."""
    free = select(Batch).where(Batch.id == batch_id, Batch.status.in_(statuses), _IS_FREE)
    # Wake-ups are often repeated, and looking first keeps those from the writers' lock.
    with services.db.read() as session:
        if not ((batch := session.scalar(free)) and _has_room(session, batch)):
            return None
    with services.db.write() as session:
        if BatchStatus.VALIDATING in statuses:
            # Or several workers could each find room for one more of the same tenant's files.
            take_turn(session)
        if not ((batch := session.scalar(free.with_for_update())) and _has_room(session, batch)):
            return None
        batch.lease_token += 1
        batch.lease_expires_at = now(session) + LEASE_SECONDS
    return BatchLease(services, batch, stopping)


def to_ingest(session: Session, only: str | None = None) -> Iterator[str]:
    """The ids of each tenant's oldest batches, as far as it has room. `only` is a tenant."""
    query = select(Batch.id, Batch.tenant, Batch.awaits_models, Batch.backend).order_by(
        Batch.number
    )
    query = query.where(_VALIDATING, _IS_FREE, *([Batch.tenant == only] if only else []))
    if waiting := session.execute(query).all():
        used, share = _slots(session)
    for batch_id, tenant, awaits_models, backend in waiting:
        if used[tenant] < share and (not awaits_models or served_models(session, only=backend)):
            used[tenant] += 1
            yield batch_id


def _has_room(session: Session, batch: Batch) -> bool:
    if batch.status != BatchStatus.VALIDATING:
        return True
    used, share = _slots(session)
    return used[batch.tenant] < share


def _slots(session: Session) -> tuple[Counter[str], int]:
    """How many each tenant uses, and how many one may."""
    running = select(Batch.tenant).where(_VALIDATING, ~_IS_FREE, Batch.lease_failures == 0)
    workers = session.scalars(select(func.count()).where(Worker.expires_at > NOW)).one()
    return Counter(session.scalars(running)), TENANT_SLOTS * max(1, workers)
