"""`app.main` still includes this."""

from app.batches.operator_endpoints import router

__all__ = ["router"]
