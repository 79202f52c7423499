"""How long a file may take."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.backends.costs import learned_costs
from app.backends.models import Backend
from app.infra.db import now
from app.inputs.check.sizing import Load
from app.ledger.models import Batch

_BATCHES_SEARCHED = 200
_BATCHES_USED = 10
# A generated token takes a step of its own, while a prompt's tokens share one.
_OUTPUT_WEIGHT = 5
# Where nothing has been seen yet.
_ASSUMED_ANSWER_TOKENS = 256
_ASSUMED_SLOTS = 32


def from_history(session: Session, tenant: str, model: str, load: Load) -> float | None:
    """At the pace of the tenant's latest batches, which gave way to chat as this one will."""
    started = select(Batch).where(
        Batch.tenant == tenant, Batch.completed > Batch.reused, ~Batch.paused
    )
    latest = session.scalars(started.order_by(Batch.number.desc()).limit(_BATCHES_SEARCHED))
    history = [batch for batch in latest if batch.models == [model]][:_BATCHES_USED]
    output = sum(batch.output_tokens for batch in history)
    work = sum(batch.input_tokens for batch in history) + _OUTPUT_WEIGHT * output
    if not work:
        return None
    usual_answer = output / sum(batch.completed - batch.reused for batch in history)
    expected = load.input_tokens + _OUTPUT_WEIGHT * load.expected_output(usual_answer)
    return expected / work * _busy_seconds(history, now(session))


def from_costs(backend: Backend, load: Load) -> float | None:
    """On an idle engine, at the costs that the governor has learned from watching it."""
    costs = learned_costs(backend.learned)
    if costs is None:
        return None
    output = load.expected_output(_ASSUMED_ANSWER_TOKENS)
    sequences: int = min(load.requests, (backend.learned or {}).get("slots") or _ASSUMED_SLOTS)
    return costs.seconds(load.input_tokens, output, sequences)


def _busy_seconds(batches: list[Batch], moment: float) -> float:
    """Time in which several ran is counted once, since they shared the backend."""
    spans = sorted(
        (
            batch.in_progress_at or batch.created_at,
            batch.cancelling_at or batch.finalizing_at or batch.expired_at or moment,
        )
        for batch in batches
    )
    seconds = covered_until = 0.0
    for start, end in spans:
        seconds += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return seconds
