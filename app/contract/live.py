"""The contract in force. Each process polls SQL for it, so an apply needs no restart."""

import math
import threading
import time
from bisect import bisect_right
from weakref import WeakKeyDictionary

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.backends.models import Fleet
from app.contract.document import Contract
from app.contract.models import ContractVersion
from app.infra.db import Database
from app.infra.services import Services

# Well inside the two seconds in which an apply has to take effect.
_FRESH_SECONDS = 0.5


def contract_of(row: ContractVersion) -> Contract:
    return Contract.model_validate(row.document)


def live_version(session: Session) -> ContractVersion:
    newest = select(ContractVersion).order_by(ContractVersion.version.desc()).limit(1)
    return session.scalars(newest).one()


def take_turn(session: Session) -> None:
    """Keep other applies, admissions and key changes waiting until this transaction ends."""
    # SQLite leaves the lock out, and has one writer anyway.
    first = select(ContractVersion.version).where(ContractVersion.version == 0)
    session.execute(first.with_for_update(key_share=True))


class LiveContract:
    """`cached` and `version` never block. They are the default's until the first refresh."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._lock = threading.Lock()
        self._refreshed_at = -math.inf
        self._applied_at: list[float] = []
        self._cache_secret = ""
        self.cached = Contract()
        self.version = 0

    def current(self) -> Contract:
        """Reads SQL at most twice a second."""
        if time.monotonic() - self._refreshed_at > _FRESH_SECONDS:
            self.refresh()
        return self.cached

    def refresh(self) -> None:
        with self._lock, self._db.read() as session:
            self._cache_secret = self._cache_secret or session.get_one(Fleet, 1).cache_secret
            newer = select(ContractVersion.applied_at).where(ContractVersion.version > self.version)
            if times := session.scalars(newer.order_by(ContractVersion.version)).all():
                row = session.get_one(ContractVersion, self.version + len(times))
                self.cached, self.version = contract_of(row), row.version
                self._applied_at += times
            self._refreshed_at = time.monotonic()

    def cache_owner(self, tenant: str) -> str:
        """Whose part of the prefix cache a request uses, for `guard_body`. It is a secret."""
        assert self._cache_secret, "nothing is sent before the first refresh"
        return f"{self._cache_secret}:{tenant}"

    def versions_during(self, start: float, end: float | None) -> list[int]:
        """The versions that were live between two readings of the database's clock."""
        self.current()
        first = bisect_right(self._applied_at, start)
        last = bisect_right(self._applied_at, math.inf if end is None else end)
        return list(range(first, last + 1))


_CACHES: WeakKeyDictionary[Services, LiveContract] = WeakKeyDictionary()


def live_contract(services: Services) -> LiveContract:
    """The one that all users of these services share."""
    return _CACHES.get(services) or _CACHES.setdefault(services, LiveContract(services.db))
