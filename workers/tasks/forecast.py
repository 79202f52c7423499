"""Renews every batch's forecast, and warns the owners of those that may be late."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from sqlalchemy import delete, exists, insert, select, update
from sqlalchemy.orm import Session

from app.access.audit import record
from app.access.caller import Caller
from app.backends.repository import list_backends
from app.contract.live import live_contract
from app.forecast import repository
from app.forecast.capacity import HOUR
from app.forecast.models import Debt, Forecaster
from app.forecast.plan import Prospect
from app.forecast.schemas import Cause, Ends, Forecast
from app.forecast.sites import Site, combined, read_sites
from app.infra.db import NOW, Database, now
from app.infra.services import Services
from app.ledger.backlog import IS_ACTIVE
from app.ledger.models import Batch, BatchForecast
from app.webhooks.outbox import announce

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 2.0
# A long queue is forecast less often, so that all workers together spend little of one core on it.
_REST_PER_SECOND = 30
_LONGEST_REST_SECONDS = 120.0
# If the worker dies meanwhile, another takes over after this long.
_TURN_SECONDS = 30.0
# Transactions are short, with pauses between, so that no dispatcher waits for SQLite's one lock.
_ROWS_AT_ONCE = 100
_PAUSE_PER_SECOND = 4
# A time is written again once it has moved by this much of how far away it is.
_WORTH_WRITING = 0.02
# More replicas would not help a batch that somebody has stopped.
_NOT_DEMAND = (Cause.PAUSED, Cause.HELD, Cause.CRASH_HOLD)
_TAKE_TURN = update(Forecaster).values(due_at=NOW + _TURN_SECONDS)


def forecast_if_due(services: Services) -> None:
    """Any number of workers may call it. With no batch about, it only reads."""
    with services.db.read() as session:
        state = session.get_one(Forecaster, 1)
        is_busy = state.demand or session.scalar(select(exists().where(IS_ACTIVE)))
        has_news = repository.group_models(session, list_backends(session)) != state.group_models
        if state.due_at > now(session) or not (is_busy or has_news):
            return
    with services.db.write() as session:
        if not session.connection().execute(_TAKE_TURN.where(Forecaster.due_at <= NOW)).rowcount:
            return
    forecast(services)


def forecast(services: Services) -> None:
    began, contract = time.monotonic(), live_contract(services).current()
    with services.db.read() as session:
        moment, stored = now(session), repository.stored_forecasts(session)
        group_models = repository.group_models(session, list_backends(session))
        sites = read_sites(session, contract, moment)
    by_batch, demand = _prospects(set(sites.values()))
    changed = []
    for old in stored:
        if its := by_batch.get(old.number):
            ends, urgent = combined([p.ends for p in its]), any(p.urgent for p in its)
            warns = _calls_for_warning(old, ends, moment)
            if warns or old.urgent != urgent or _differs(old, ends, moment):
                changed.append((old, ends, urgent))
    rest_s = min((time.monotonic() - began) * _REST_PER_SECOND, _LONGEST_REST_SECONDS)
    changed.sort(key=lambda change: change[0].deadline)
    write_s = 0.0
    for start in range(0, len(changed), _ROWS_AT_ONCE):
        time.sleep(write_s * _PAUSE_PER_SECOND)
        began = time.thread_time()
        _save(services.db, changed[start : start + _ROWS_AT_ONCE], moment)
        write_s = time.thread_time() - began
    with services.db.write() as session:
        ended = ~exists().where(Batch.number == BatchForecast.batch_number, IS_ACTIVE)
        unknown = [old.number for old in stored if old.cause and old.number not in by_batch]
        gone = ended | BatchForecast.batch_number.in_(unknown[:_ROWS_AT_ONCE])
        session.connection().execute(delete(BatchForecast).where(gone))
        if not stored:
            # Every lender has finished, so nobody is left to pay back.
            session.connection().execute(delete(Debt))
        news = {"demand": demand, "group_models": group_models, "due_at": NOW + rest_s}
        session.connection().execute(update(Forecaster).values(news))


def _prospects(sites: Iterable[Site]) -> tuple[dict[int, list[Prospect]], dict[str, list[float]]]:
    """Those of each batch, and each model's engine-hours of backlog and of late work."""
    by_batch: dict[int, list[Prospect]] = defaultdict(list)
    demand: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for site in sites:
        prospects = site.prospects()
        for job, model in site.jobs.items():
            hours, prospect = demand[model], prospects.get(job)
            if prospect:
                by_batch[job.number].append(prospect)
            if site.stopped.get(job) not in _NOT_DEMAND:
                hours[0] += job.work / site.engine_rate / HOUR
                hours[1] += prospect.late_work / site.engine_rate / HOUR if prospect else 0.0
    return by_batch, demand


def _differs(old: Any, ends: Ends, moment: float) -> bool:
    if old.cause != ends.cause:
        return True
    before, deadline = repository.stored_ends(old), old.deadline
    return before.outlook(deadline, moment) != ends.outlook(deadline, moment) or any(
        abs((then or 0) - (new or 0)) > max(1.0, _WORTH_WRITING * ((new or 0) - moment))
        for then, new in zip(before[:3], ends[:3], strict=True)
    )


def _calls_for_warning(old: Any, ends: Ends, moment: float) -> bool:
    """Each deadline has one warning when it is at risk, and one when it is likely to be missed."""
    deadline = old.deadline
    outlook = ends.outlook(deadline, moment)
    if old.warned_of == deadline:
        return outlook == "late" and not old.warned_late
    # Or a minute's hold would alarm the owner of every batch that has a day or a week.
    is_early = not old.deadline_at and moment < old.created_at + (deadline - old.created_at) / 4
    return outlook == "late" or (outlook == "at_risk" and not is_early)


def _save(db: Database, changes: list[tuple[Any, Ends, bool]], moment: float) -> None:
    with db.write() as session:
        session.connection().execute(_TAKE_TURN)
        rows = []
        for old, ends, urgent in changes:
            row = {"batch_number": old.number, **ends._asdict(), "urgent": urgent}
            row |= {"warned_of": old.warned_of, "warned_late": bool(old.warned_late)}
            if _calls_for_warning(old, ends, moment):
                told = Forecast.of(ends, old.deadline, moment)
                row |= {"warned_of": old.deadline, "warned_late": told.outlook == "late"}
                _warn(session, old.tenant, old.id, told)
            rows.append(row)
        numbers = [old.number for old, *_ in changes]
        session.connection().execute(
            delete(BatchForecast).where(BatchForecast.batch_number.in_(numbers))
        )
        session.connection().execute(insert(BatchForecast), rows)


def _warn(session: Session, tenant: str, batch_id: str, told: Forecast) -> None:
    detail = f"{told.outlook}: {told.reason}"
    record(session, Caller("forecast", tenant), "batch.at_risk", batch_id, detail)
    announce(session, tenant=tenant, batch_id=batch_id, status="at_risk", **told.model_dump())
    log.warning("%s may miss its deadline (%s)", batch_id, detail)
