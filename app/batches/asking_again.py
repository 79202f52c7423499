"""Its callers are moving to `app.batches.retries`."""

from app.batches.retries import asked_again

__all__ = ["asked_again"]
