"""The queries that the forecast makes."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import case, func, select
from sqlalchemy.orm import Session

from app.backends.addresses import names_of
from app.backends.models import Backend
from app.backends.repository import list_backends, list_groups
from app.forecast.capacity import Observation
from app.forecast.models import Debt, Forecaster
from app.forecast.schemas import Cause, Ends
from app.forecast.shares import Account
from app.history.models import Sample
from app.history.reasons import WANTING_MORE
from app.infra.db import Database
from app.ledger.backlog import IS_ACTIVE
from app.ledger.leases import Lease, hold
from app.ledger.models import DEADLINE, DUE_AT, Batch, BatchForecast, Lane

_FIGURES = (
    Sample.seconds,
    case((Sample.loaded | Sample.reason.in_(WANTING_MORE), Sample.seconds), else_=0.0),
    *(Sample.input_tokens, Sample.output_tokens, Sample.answers, Sample.chat_open_seconds),
)
_OPEN_LANES = (
    select(Batch.number, Batch.queue_class, Batch.tenant, DUE_AT.label("due_at"))
    .add_columns(Batch.deadline_at, Batch.total, (Batch.completed - Batch.reused).label("answers"))
    .add_columns(Batch.input_tokens, Batch.output_tokens)
    .add_columns(Batch.estimated_tokens, Batch.max_output_tokens)
    .add_columns(Batch.backend, Batch.admitted, Batch.paused, Batch.held_at)
    .add_columns(Lane.model, Lane.unfinished, BatchForecast.urgent)
    .outerjoin(Lane)
    .outerjoin(BatchForecast)
    .where(IS_ACTIVE, (Lane.unfinished > 0) | (Lane.model.is_(None) & Batch.awaits_models))
    .order_by(Batch.number)
)
_STORED = (
    select(Batch.number, Batch.id, Batch.tenant, Batch.created_at, Batch.deadline_at)
    .add_columns(DEADLINE.label("deadline"), *BatchForecast.__table__.columns)
    .outerjoin(BatchForecast)
    .where(IS_ACTIVE)
)


def stored_forecasts(session: Session) -> Sequence[Any]:
    """A row for each unfinished batch. Its `cause` is None if it has no forecast."""
    return session.connection().execute(_STORED).all()


def open_lanes(session: Session) -> Sequence[Any]:
    """A batch that waits for any backend to list its models has one, with no model."""
    return session.connection().execute(_OPEN_LANES).all()


def periods_by_source(session: Session, step: int, since: float) -> dict[str, list[Observation]]:
    """By backend, or for replicas by group, so that what is known outlives them."""
    query = (
        select(Sample.backend, Sample.start, *map(func.sum, _FIGURES))
        .where(Sample.step == step, Sample.start >= int(since))
        .group_by(Sample.start, Sample.backend)
    )
    found, rows = defaultdict(list), session.connection().execute(query)
    for name, start, seconds, busy_s, prompt, output, answers, chat_s in rows:
        if seconds:
            period = Observation(start, seconds, busy_s, prompt, output, answers, chat_s / seconds)
            found[names_of(name)[1]].append(period)
    return found


def group_models(session: Session, backends: Collection[Backend]) -> dict[str, list[str]]:
    """What each group's replicas serve, or served last if it has none."""
    remembered, found = session.get_one(Forecaster, 1).group_models, {}
    for group in list_groups(session):
        served = {m for b in backends if b.group_name == group.name for m in b.models or ()}
        found[group.name] = sorted(served) or remembered.get(group.name, [])
    return found


def models_at_zero(session: Session, only: str | None = None) -> set[str]:
    """Those of groups without replicas. A batch for one is accepted, and may so wake them."""
    backends = list_backends(session)
    if any(backend.models is None and backend.status_at is None for backend in backends):
        return set()
    groups = group_models(session, backends)
    return {model for name, models in groups.items() if only in (None, name) for model in models}


def ends_of(session: Session, numbers: Collection[int]) -> dict[int, Ends]:
    rows = session.scalars(select(BatchForecast).where(BatchForecast.batch_number.in_(numbers)))
    return {row.batch_number: stored_ends(row) for row in rows}


def stored_ends(row: Any) -> Ends:
    return Ends(row.earliest_at, row.expected_at, row.latest_at, Cause(row.cause))


def debts_on(session: Session, backends: Collection[Backend]) -> dict[Account, float]:
    """In tokens."""
    debts: dict[Account, float] = defaultdict(float)
    ids = [backend.id for backend in backends]
    for accounts in session.scalars(select(Debt.accounts).where(Debt.backend_id.in_(ids))):
        for queue_class, tenant, tokens in accounts:
            debts[queue_class, tenant] += tokens
    return dict(debts)


def save_debts(db: Database, lease: Lease, debts: Mapping[Account, float]) -> None:
    accounts = [[*account, tokens] for account, tokens in debts.items()]
    with db.write() as session:
        session.merge(Debt(backend_id=hold(session, lease).id, accounts=accounts))
