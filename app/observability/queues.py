"""How much waits, in batches and in flex requests."""

from collections import Counter

from pydantic import BaseModel
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from app.contract.document import Contract
from app.flex import queues as flex_queues
from app.flex.models import FlexQueue
from app.ledger.backlog import IS_ACTIVE, queued_tokens
from app.ledger.models import Batch

_UNFINISHED = func.sum(Batch.total - Batch.completed - Batch.failed)


class ClassDepth(BaseModel):
    queue_class: str
    batches: int
    requests: int
    tokens: int
    """Of the prompts, estimated from their size."""
    flex: flex_queues.FlexDepth


def queue_depths(session: Session, contract: Contract) -> list[ClassDepth]:
    """Every class for jobs, the most urgent first, and then any dropped one that has work."""
    query = select(Batch.queue_class, func.count(), _UNFINISHED).where(IS_ACTIVE)
    found = {name: counts for name, *counts in session.execute(query.group_by(Batch.queue_class))}
    flex = flex_queues.depths_by(session, FlexQueue.queue_class)
    return [
        ClassDepth(
            queue_class=name,
            batches=found.get(name, (0, 0))[0],
            requests=found.get(name, (0, 0))[1],
            tokens=queued_tokens(session, Batch.queue_class == name) if name in found else 0,
            flex=flex[name],
        )
        for name in {**contract.classes_for("jobs"), **found, **flex}
    ]


def unfinished_by_tenant(session: Session) -> Counter[str]:
    query = select(Batch.tenant, _UNFINISHED).where(IS_ACTIVE).group_by(Batch.tenant)
    found = Counter({tenant: int(requests) for tenant, requests in session.execute(query)})
    for tenant, depth in flex_queues.depths_by(session, FlexQueue.tenant).items():
        found[tenant] += depth.requests
    return found
