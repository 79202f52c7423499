"""What a process needs in order to reach the service's state."""

from dataclasses import dataclass

from app.infra.broker import Broker
from app.infra.db import Database
from app.infra.storage import Storage
from app.settings import Settings


@dataclass(frozen=True, eq=False)
class Services:
    """One for each process, opened after any fork. Threads may share it."""

    settings: Settings
    db: Database
    storage: Storage
    broker: Broker

    @classmethod
    def open(cls, settings: Settings) -> "Services":
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        db = Database(settings.database)
        return cls(settings, db, Storage(settings.storage), Broker(settings))

    def close(self) -> None:
        self.broker.close()
        self.db.close()
