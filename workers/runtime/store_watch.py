"""A worker that cannot reach the file store leaves the work to one that can.

If no worker can, each carries on: it keeps its results in memory, and flex requests need no store.
"""

import ctypes
import logging
import multiprocessing

from obstore.exceptions import BaseError as StorageError

from app.backends.slots import another_has_store
from app.infra.services import Services

log = logging.getLogger(__name__)

# When the store itself goes down, every worker has said so before any has failed this often.
_FAILURES = 3


class StoreWatch:
    """Make it before the worker forks. One process looks, and all of them read `cut_off`."""

    def __init__(self, worker: str) -> None:
        self.worker, self._failures = worker, 0
        self._cut_off = multiprocessing.RawValue(ctypes.c_bool, False)

    @property
    def has_store(self) -> bool:
        return not self._failures

    @property
    def cut_off(self) -> bool:
        return self._cut_off.value

    def look(self, services: Services) -> None:
        # This is asked first, or a store that has just come back would seem gone for us alone.
        with services.db.read() as session:
            replaceable = another_has_store(session, self.worker)
        try:
            services.storage.check()
        except (StorageError, OSError) as error:
            if not self._failures:
                log.error("Cannot use --storage-url: %s", str(error).partition("\n")[0])
            self._failures += 1
        else:
            if self._failures:
                log.info("The file store is back")
            self._failures = 0
        cut_off = replaceable and self._failures >= _FAILURES
        if cut_off and not self.cut_off:
            log.warning("Another worker can reach the file store, so this one gives up its work")
        self._cut_off.value = cut_off
