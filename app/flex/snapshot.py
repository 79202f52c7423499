"""What admitting a flex request needs from SQL. It is read twice a second, not for each request."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from sqlalchemy.orm import Session

from app.backends.addresses import is_chosen
from app.backends.models import Backend
from app.backends.repository import list_backends, served_models
from app.backends.waiting import why_waiting
from app.flex.models import FlexQueue
from app.flex.queues import FlexDepth, depths_by
from app.flex.requests import QueueKey
from app.infra.db import now
from app.ledger.backlog import TAKES_ROOM, queued_tokens_by
from app.ledger.models import Batch


@dataclass(frozen=True, slots=True)
class Snapshot:
    read_at: float
    backends: list[Backend]
    models: dict[str, str]
    # These two hold other processes' flex requests. Their tokens include those of batches.
    tenants: defaultdict[str, FlexDepth]
    classes: defaultdict[str, FlexDepth]
    reasons: dict[QueueKey, str]
    """Why each queue waits."""

    @classmethod
    def read(cls, session: Session, owner: str, queues: Collection[QueueKey], at: float) -> Self:
        backends, moment = list_backends(session), now(session)
        tenants = depths_by(session, FlexQueue.tenant, but_owner=owner)
        for name, tokens in queued_tokens_by(session, Batch.tenant).items():
            tenants[name].tokens += tokens
        classes = depths_by(session, FlexQueue.queue_class, but_owner=owner)
        for name, tokens in queued_tokens_by(session, Batch.queue_class, TAKES_ROOM).items():
            classes[name].tokens += tokens
        reasons = {
            key: why_waiting(session, able, key.id, moment)[1]
            for key in queues
            if (able := serving(backends, key))
        }
        return cls(at, backends, served_models(session), tenants, classes, reasons)


def serving(backends: list[Backend], key: QueueKey) -> list[Backend]:
    return [b for b in backends if key.model in (b.models or ()) and is_chosen(b.name, key.backend)]
