"""Its callers are moving to `app.batches.leases`."""

from app.batches.leases import TENANT_SLOTS

__all__ = ["TENANT_SLOTS"]
