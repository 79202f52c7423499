"""How much work a backend may take, given that it may be held, leaving or new."""

from sqlalchemy import ColumnElement, exists, func, select
from sqlalchemy.orm import Session

from app.backends.models import Backend
from app.infra.db import now
from app.ledger.models import IS_CLAIMED, Batch, Request

# A replica is usually added because chat is short of capacity, and looks idle only until its
# load balancer has noticed it. So it gets 2 requests, and twice as many every 10 seconds.
_RAMP_START = 2
_RAMP_DOUBLING_SECONDS = 10.0
RAMP_SECONDS = 80.0


def may_work(backend: str) -> ColumnElement[bool]:
    """A condition on batches. For a backend that is leaving, it holds while it has claims there."""
    has_claims = (
        exists()
        .where(IS_CLAIMED, Request.claimed_by == Backend.id, Request.batch_number == Batch.number)
        .correlate_except(Request)
    )
    staying = ~Backend.draining & Backend.missing_since.is_(None)
    return (
        exists()
        .where(Backend.name == backend, ~Backend.held, staying | has_claims)
        .correlate_except(Backend)
    )


def ramp_limit(backend: Backend, moment: float) -> int | None:
    """The most requests that it may have claimed, or None if it is not being ramped up."""
    if backend.ramp_from is None or moment - backend.ramp_from >= RAMP_SECONDS:
        return None
    return int(_RAMP_START * 2 ** (max(0.0, moment - backend.ramp_from) / _RAMP_DOUBLING_SECONDS))


def claimable(session: Session, backend: Backend, wanted: int) -> int:
    """How many of the requests that its dispatcher wants it may claim now."""
    if not backend.takes_work:
        return 0
    if backend.ramp_from is None or (limit := ramp_limit(backend, now(session))) is None:
        return wanted
    claimed = select(func.count()).where(IS_CLAIMED, Request.claimed_by == backend.id)
    return max(0, min(wanted, limit - session.scalars(claimed).one()))
