"""The gateway's copy of the contract, the keys and the backends.

Requests read only this copy, so a database that is slow or down costs chat nothing.
"""

import logging
import ssl
import threading
from dataclasses import dataclass
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from app.access.key_lookup import KeyRing
from app.backends.models import Backend
from app.backends.repository import api_key, list_backends
from app.backends.tls import tls_context
from app.contract.live import LiveContract
from app.infra.db import Database

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.5


@dataclass(frozen=True, slots=True, eq=False)
class Upstream:
    name: str
    url: str
    key: str | None
    tls: ssl.SSLContext
    models: dict[str, Any]
    leaving: bool

    @classmethod
    def of(cls, row: Backend) -> "Upstream":
        models = row.models or {}
        return cls(row.name, row.url, api_key(row), tls_context(row), models, row.leaving)


class Directory:
    def __init__(self, db: Database, operator_key: str | None) -> None:
        self._db = db
        self.contract = LiveContract(db)
        self.keys = KeyRing(db, operator_key)
        self.backends: list[Upstream] = []
        self.fresh = False

    def refresh(self) -> None:
        self.keys.refresh()
        self.contract.refresh()
        with self._db.read() as session:
            self.backends = [Upstream.of(row) for row in list_backends(session)]
        self.fresh = True

    def follow(self, stop: threading.Event) -> None:
        while not stop.wait(_REFRESH_SECONDS):
            was_fresh = self.fresh
            try:
                self.refresh()
            except (SQLAlchemyError, ValueError) as error:
                self.fresh = False
                if was_fresh:
                    log.warning("The gateway goes on with the keys and rules it has: %s", error)
            else:
                if not was_fresh:
                    log.info("The gateway reads the database again")

    def serving(self, model: object) -> list[Upstream]:
        """The backends that have listed the model. If none has, the lists may be old: all."""
        listing = [b for b in self.backends if isinstance(model, str) and model in b.models]
        return listing or list(self.backends)
