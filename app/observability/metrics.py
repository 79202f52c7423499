"""Prometheus metrics. All come from SQL at each scrape, so any API process gives the same.

Labels hold only what an operator names, such as backends, models and tenants, and fixed words.
"""

from collections import Counter
from functools import partial

from prometheus_client.utils import floatToGoString
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from app.backends.costs import engine_seconds
from app.backends.models import Backend
from app.backends.repository import list_backends, served_models
from app.backends.slots import live_slots
from app.contract.document import Contract
from app.contract.live import contract_of, live_version
from app.contract.measurements import regressions
from app.experiment.blocks import LATENCIES
from app.experiment.slowdown import PERCENTILES, measure
from app.experiment.store import blocks_of
from app.forecast.models import Forecaster
from app.forecast.repository import stored_ends, stored_forecasts
from app.history.models import UsageSample
from app.history.percentiles import EDGES, cumulative, percentile
from app.history.reading import ALL_TIME, Activity, Span, Sums, activities, usage_by
from app.history.usage import WAIT_EDGES
from app.infra.db import now
from app.infra.services import Services
from app.ledger.lifecycle import ENDED, BatchStatus
from app.ledger.models import IS_KEPT, Batch
from app.observability.catalogue import MetricsPage
from app.observability.health import check_parts
from app.observability.queues import queue_depths, unfinished_by_tenant
from app.webhooks.models import Delivery

# A breach that has been mended must soon leave the figures, and a scrape must stay quick.
_RECENT_SECONDS, _RECENT_BLOCKS = 6 * 3600, 30
_EDGE_LABELS: list[str] = list(map(floatToGoString, EDGES))
_LOADS = {True: "batch", False: "none"}


def scrape(services: Services, tenant: str | None) -> MetricsPage:
    """A tenant sees nothing but its own series. None is for an operator, who sees all."""
    if tenant is not None:
        with services.db.read() as session:
            _add_tenants(page := MetricsPage("tenant_"), session, tenant)
        return page
    page = MetricsPage()
    for part, is_up in check_parts(services).items():
        page.add("part_up", is_up, part=part.replace(" ", "_"))
    with services.db.read() as session:
        moment, live = now(session), live_version(session)
        ever, recent = activities(session, ALL_TIME), activities(session, Span.before(moment, "5m"))
        for backend in list_backends(session):
            _add_state(page, backend, moment)
            _add_history(page, backend.name, ever[backend.name], recent[backend.name])
            _add_slowdown(page, session, backend.name, moment)
        page.add("dispatcher_slots", live_slots(session))
        page.add("contract_version", live.version)
        page.add("contract_regressions", len(regressions(session, live)))
        page.add("queued_webhooks", session.query(Delivery).count())
        _add_batches(page, session)
        _add_queues(page, session, contract_of(live))
        _add_demand(page, session)
        _add_tenants(page, session, None)
    return page


def _add_state(page: MetricsPage, backend: Backend, moment: float) -> None:
    add, status = partial(page.add, backend=backend.name), backend.fresh_status(moment)
    add("backend_watched", status is not None)
    add("backend_active", backend.takes_work)
    add("backend_held", backend.held)
    if status:
        add("backend_up", status.reachable)
        add("backend_warnings", len(status.warnings))
        for figure in ("open_sequences", "chat_sequences", "allowance"):
            add(f"backend_{figure}", status.figures.get(figure, 0))
    for token, counts in (("input", (1, 0)), ("output", (0, 1))):
        if seconds := engine_seconds(backend.learned, *counts):
            add("token_cost_seconds", seconds, token=token)


def _add_history(page: MetricsPage, backend: str, ever: Activity, recent: Activity) -> None:
    for reason, seconds in ever.seconds_by_reason.items():
        page.add("backend_seconds", seconds, backend=backend, reason=reason)
    whole = ever.whole
    for figure in ("answers", "input_tokens", "output_tokens", "pauses"):
        page.add(figure, whole[figure], backend=backend)
    # Where no chat was timed there is no series, since a zero would read as a latency.
    was_timed = any(cumulative(whole, latency)[-1] for latency in LATENCIES)
    for loaded, load in _LOADS.items():
        add, sums = partial(page.add, backend=backend, load=load), ever.by_load[loaded]
        for figure in ("chat_seconds", "spare_seconds"):
            add(figure, sums[figure])
        for latency in LATENCIES:
            stem = f"chat_{latency}"
            for suffix in ("_count", "_sum"):
                add(f"{stem}_seconds", sums[latency + suffix], suffix)
            if was_timed:
                for edge, chats in zip(_EDGE_LABELS, cumulative(sums, latency), strict=True):
                    add(f"{stem}_measured_seconds", chats, "_bucket", le=edge)
            for percent in PERCENTILES:
                if found := percentile(cumulative(recent.by_load[loaded], latency), percent):
                    add(f"{stem}_percentile_seconds", found, percentile=str(percent))


def _add_slowdown(page: MetricsPage, session: Session, backend: str, moment: float) -> None:
    """What was not measured has no series."""
    found = measure(blocks_of(session, backend, moment - _RECENT_SECONDS, most=_RECENT_BLOCKS))
    for figure, ratio in found.figures().items():
        add = partial(page.add, backend=backend, figure=figure, clock=found.clocks[-1])
        add("chat_slowdown", ratio.ratio)
        add("chat_slowdown_low", ratio.low)
        add("chat_slowdown_high", ratio.high)
        if ratio.bound:
            add("chat_slowdown_bound", ratio.bound)


def _add_batches(page: MetricsPage, session: Session) -> None:
    kept = select(Batch.status, func.count()).where(IS_KEPT).group_by(Batch.status)
    counts = dict(session.execute(kept).all())
    for status in BatchStatus:
        page.add("batches", counts.get(status, 0), status=status.value)
    unended = select(func.count()).where(Batch.status.in_(set(BatchStatus).difference(ENDED)))
    page.add("held_batches", session.scalars(unended.where(Batch.held_at.is_not(None))).one())
    page.add("stuck_batches", session.scalars(unended.where(Batch.lease_failures > 0)).one())


def _add_queues(page: MetricsPage, session: Session, contract: Contract) -> None:
    usage = usage_by(session, ALL_TIME, UsageSample.queue_class, flex=True)
    for queue in queue_depths(session, contract):
        add = partial(page.add, queue_class=queue.queue_class)
        add("queued_batches", queue.batches)
        add("queued_requests", queue.requests)
        add("queued_tokens", queue.tokens)
        add("flex_queued_requests", queue.flex.requests - queue.flex.running, state="waiting")
        add("flex_queued_requests", queue.flex.running, state="running")
        add("flex_longest_wait_seconds", queue.flex.longest_wait_seconds)
        sums = usage.get(queue.queue_class, Sums())
        add("flex_requests", sums["answers"], outcome="answered")
        for outcome in ("failed", "refused", "withdrawn"):
            add("flex_requests", sums[outcome], outcome=outcome)
        for direction in ("input", "output"):
            add("flex_tokens", sums[f"{direction}_tokens"], direction=direction)
        for edge, over in WAIT_EDGES.items():
            add("flex_wait_seconds", sums["answers"] - sums[over], "_bucket", le=str(float(edge)))
        add("flex_wait_seconds", sums["answers"], "_bucket", le="+Inf")
        add("flex_wait_seconds", sums["answers"], "_count")
        add("flex_wait_seconds", sums["wait_seconds"], "_sum")


def _add_demand(page: MetricsPage, session: Session) -> None:
    """Every known model has a series, since an autoscaler takes a missing one for an error."""
    state = session.get_one(Forecaster, 1)
    models = set(served_models(session)).union(state.demand, *state.group_models.values())
    for model in sorted(models):
        backlog_hours, late_hours = state.demand.get(model, (0, 0))
        page.add("backlog_engine_hours", backlog_hours, model=model)
        page.add("late_engine_hours", late_hours, model=model)


def _add_tenants(page: MetricsPage, session: Session, only: str | None) -> None:
    """These are of batches and flex requests together."""
    usage = usage_by(session, ALL_TIME, UsageSample.tenant, tenant=only)
    for tenant, sums in usage.items():
        page.add("tenant_requests", sums["answers"], tenant=tenant, outcome="answered")
        page.add("tenant_requests", sums["failed"], tenant=tenant, outcome="failed")
        for way in ("input", "output"):
            page.add("tenant_tokens", sums[f"{way}_tokens"], tenant=tenant, direction=way)
    unfinished = unfinished_by_tenant(session)
    for tenant in sorted({*usage, *unfinished}):
        if only in (None, tenant):
            page.add("tenant_queued_requests", unfinished[tenant], tenant=tenant)
    moment = now(session)
    outlooks = Counter(
        (row.tenant, stored_ends(row).outlook(row.deadline, moment))
        for row in stored_forecasts(session)
        if row.cause and only in (None, row.tenant)
    )
    for (tenant, outlook), count in outlooks.items():
        page.add("tenant_batches", count, tenant=tenant, outlook=outlook)
