"""What a process needs in order to reach the service's state."""

from dataclasses import dataclass

from app.infra.broker import Broker
from app.infra.data_folder import prepare_data_folder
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
        prepare_data_folder(settings.data_dir)
        db = Database(settings.database)
        # A batch's normalised copy can be larger than its file.
        storage = Storage(settings.storage, 2 * settings.max_file_bytes)
        return cls(settings, db, storage, Broker(settings))

    def close(self) -> None:
        self.broker.close()
        self.db.close()
