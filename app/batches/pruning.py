"""Its callers are moving to `app.batches.deletion`."""

from app.batches.deletion import prune

__all__ = ["prune"]
