"""The flex queues of all processes, in SQL. This is how workers learn that there is work."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass

from sqlalchemy import delete, func, insert, select
from sqlalchemy.orm import InstrumentedAttribute, Session

from app.flex.models import FlexQueue
from app.flex.requests import QueueKey
from app.infra.db import NOW, now

# The rows of a process that has died count for this long.
_EXPIRY_SECONDS = 10.0
_IS_CURRENT = FlexQueue.expires_at > NOW


@dataclass(slots=True)
class FlexDepth:
    requests: int = 0
    """Waiting or running."""
    running: int = 0
    tokens: int = 0
    """Of the prompts, estimated from their size."""
    longest_wait_seconds: float = 0.0


def publish(session: Session, owner: str, depths: Mapping[QueueKey, FlexDepth]) -> None:
    merged: defaultdict[tuple[str, str, str], FlexDepth] = defaultdict(FlexDepth)
    for key, depth in depths.items():
        total = merged[key.tenant, key.queue_class, key.model]
        total.requests += depth.requests
        total.running += depth.running
        total.tokens += depth.tokens
        total.longest_wait_seconds = max(total.longest_wait_seconds, depth.longest_wait_seconds)
    connection, expires_at = session.connection(), now(session) + _EXPIRY_SECONDS
    connection.execute(delete(FlexQueue).where(FlexQueue.owner == owner))
    rows = [
        {"owner": owner, "tenant": tenant, "queue_class": name, "model": model}
        | asdict(depth)
        | {"expires_at": expires_at}
        for (tenant, name, model), depth in merged.items()
    ]
    if rows:
        connection.execute(insert(FlexQueue), rows)


def remove_expired(session: Session) -> None:
    session.connection().execute(delete(FlexQueue).where(~_IS_CURRENT))


def any_queue(session: Session) -> bool:
    return session.scalar(select(FlexQueue.owner).where(_IS_CURRENT).limit(1)) is not None


def owners(session: Session, models: Collection[str]) -> set[str]:
    """The URLs of the processes that have requests for these models, or just had some."""
    wanting = select(FlexQueue.owner).where(_IS_CURRENT, FlexQueue.model.in_(list(models)))
    return set(session.connection().scalars(wanting))


def depths_by(
    session: Session, group: InstrumentedAttribute[str], but_owner: str = ""
) -> defaultdict[str, FlexDepth]:
    sums = func.sum(FlexQueue.requests), func.sum(FlexQueue.running), func.sum(FlexQueue.tokens)
    query = select(group, *sums, func.max(FlexQueue.longest_wait_seconds)).group_by(group)
    found: defaultdict[str, FlexDepth] = defaultdict(FlexDepth)
    for name, requests, running, tokens, longest in session.connection().execute(
        query.where(_IS_CURRENT, FlexQueue.owner != but_owner)
    ):
        found[name] = FlexDepth(int(requests), int(running), int(tokens), longest)
    return found
