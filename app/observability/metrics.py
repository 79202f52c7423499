"""Prometheus metrics. All come from SQL at each scrape, so any API process gives the same.

Labels hold only what an operator names, such as backends, models and tenants, and fixed words.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    SummaryMetricFamily,
)
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from app.backends.models import Backend
from app.backends.repository import list_backends
from app.backends.slots import live_slots
from app.contract.live import live_contract, live_version
from app.contract.measurements import regressions
from app.experiment.blocks import LATENCIES
from app.experiment.slowdown import PERCENTILES
from app.history.models import Bucket, Sample
from app.history.percentiles import (
    EDGES,
    counts_by_backend,
    cumulative,
    percentile,
)
from app.history.reading import Span, Sums, sums_by
from app.history.store import EVER
from app.infra.db import now
from app.infra.services import Services
from app.ledger.lifecycle import ENDED, Status
from app.ledger.models import IS_KEPT, Batch
from app.observability.deadlines import demand_metrics
from app.observability.experiment import experiment_metrics
from app.observability.flex import flex_metrics
from app.observability.health import check_parts, is_watched
from app.observability.queues import queue_depths
from app.observability.tenants import tenant_metrics
from app.webhooks.models import Delivery

_FIGURES = {
    "open_sequences": "Batch sequences that are open at the backend.",
    "chat_sequences": "Interactive sequences at the backend.",
    "allowance": "How much of the bound is spent, as a factor on what is predicted to be safe.",
}
_OUTPUT = {
    "answers": "Requests that the backend has answered.",
    "input_tokens": "Prompt tokens of those answers.",
    "output_tokens": "Output tokens of those answers.",
    "pauses": "Requests that were closed to give way.",
}
_CHAT_TIME = {
    "chat_seconds": ("chat_seconds", "Time in which chat was running."),
    "spare_seconds": ("spare_seconds", "Time in which the engine was seen to have no chat."),
}
_LATENCIES = {
    "chat_ttft_seconds": ("ttft_count", "ttft_sum", "Chat's time to first token."),
    "chat_tpot_seconds": ("tpot_count", "tpot_sum", "Chat's time per output token."),
}
_LOADS = {True: "batch", False: "none"}
_RECENT = "5m"


@dataclass(frozen=True)
class Metrics(Collector):
    services: Services
    tenant: str | None
    """Nothing but this tenant's own series is shown. None is for an operator, who sees all."""

    def collect(self) -> Iterator[Metric]:
        if self.tenant is not None:
            with self.services.db.read() as session:
                yield from tenant_metrics(session, self.tenant)
            return
        parts = {name.replace(" ", "_"): up for name, up in check_parts(self.services).items()}
        yield _gauge("part_up", "Whether a part of the service answers.", "part", parts)
        with self.services.db.read() as session:
            backends = list_backends(session)
            yield from _backends(backends, now(session))
            slots = live_slots(session)
            yield _single("dispatcher_slots", "How many backends the workers can feed.", slots)
            names = [backend.name for backend in backends]
            yield from _history(session, names)
            yield from _percentiles(session, names)
            yield from experiment_metrics(session, backends)
            yield from _batches(session)
            yield from self._queues(session)
            yield from demand_metrics(session)
            yield from tenant_metrics(session, None)
            yield from _contract(session)

    def _queues(self, session: Session) -> Iterator[Metric]:
        depths = queue_depths(session, live_contract(self.services).current())
        for unit, text in (
            ("batches", "Batches that are being read or run."),
            ("requests", "Their unfinished requests."),
            ("tokens", "The estimated prompt tokens of those requests."),
        ):
            values = {depth.queue_class: getattr(depth, unit) for depth in depths}
            yield _gauge(f"queued_{unit}", text, "queue_class", values)
        yield from flex_metrics(session, depths)
        waiting = session.scalar(select(func.count()).select_from(Delivery))
        yield _single("queued_webhooks", "Events that an endpoint has yet to accept.", waiting)


def _backends(backends: list[Backend], moment: float) -> Iterator[Metric]:
    watched = {one.name: is_watched(one, moment) for one in backends}
    yield _gauge("backend_watched", "Whether a worker reports on it.", "backend", watched)
    taking = {one.name: one.takes_work for one in backends}
    yield _gauge("backend_active", "Whether it is neither held nor draining.", "backend", taking)
    held = {one.name: one.held for one in backends}
    yield _gauge("backend_held", "Whether an operator has stopped batch work.", "backend", held)

    # An old report says nothing about the present.
    statuses = {one.name: one.status for one in backends if one.status and watched[one.name]}
    up = {name: status["reachable"] for name, status in statuses.items()}
    yield _gauge("backend_up", "Whether it answers.", "backend", up)
    warnings = {name: len(status["warnings"]) for name, status in statuses.items()}
    yield _gauge("backend_warnings", "As `slackwater backends` shows them.", "backend", warnings)
    for figure, text in _FIGURES.items():
        values = {name: status["figures"].get(figure, 0) for name, status in statuses.items()}
        yield _gauge(f"backend_{figure}", text, "backend", values)


def _history(session: Session, backends: list[str]) -> Iterator[Metric]:
    text = "Time watched, by why no more was being sent."
    time = CounterMetricFamily("slackwater_backend_seconds", text, labels=["backend", "reason"])
    totals: dict[tuple[str, bool], Sums] = defaultdict(Sums)
    reasons: dict[tuple[str, str], float] = defaultdict(float)
    condition = (Sample.step == EVER) & Sample.backend.in_(backends)
    groups = (Sample.backend, Sample.reason, Sample.loaded)
    for (backend, reason, loaded), sums in sums_by(session, condition, *groups):
        totals[backend, loaded].update(sums)
        if reason:
            reasons[backend, reason] += sums["seconds"]
    for labels, seconds in reasons.items():
        time.add_metric(labels, seconds)
    yield time

    for figure, text in _OUTPUT.items():
        counter = CounterMetricFamily(f"slackwater_{figure}", text, labels=["backend"])
        for backend in backends:
            counter.add_metric([backend], sum(totals[backend, one][figure] for one in _LOADS))
        yield counter

    split = {(name, load): totals[name, one] for name in backends for one, load in _LOADS.items()}
    for name, (figure, text) in _CHAT_TIME.items():
        counter = CounterMetricFamily(f"slackwater_{name}", text, labels=["backend", "load"])
        for labels, sums in split.items():
            counter.add_metric(labels, sums[figure])
        yield counter
    for name, (count, total, text) in _LATENCIES.items():
        summary = SummaryMetricFamily(f"slackwater_{name}", text, labels=["backend", "load"])
        for labels, sums in split.items():
            summary.add_metric(labels, sums[count], sums[total])
        yield summary


def _percentiles(session: Session, backends: list[str]) -> Iterator[Metric]:
    """Where no chat was timed there is no series, since a zero would read as a latency."""
    ever = counts_by_backend(session, Bucket.step == EVER)
    recent = counts_by_backend(session, Span.before(now(session), _RECENT).covers(Bucket))
    for latency in LATENCIES:
        stem, text = f"slackwater_chat_{latency}", f"Chat's {latency.upper()}"
        histogram = HistogramMetricFamily(
            f"{stem}_measured_seconds", f"{text}.", labels=["backend", "load"]
        )
        gauge = GaugeMetricFamily(
            f"{stem}_percentile_seconds",
            f"{text}, over the last {_RECENT}.",
            labels=["backend", "load", "percentile"],
        )
        for backend, (loaded, load) in product(backends, _LOADS.items()):
            if ever[backend]:
                up_to = cumulative(ever[backend], latency, loaded)
                buckets = list(zip(map(floatToGoString, EDGES), up_to, strict=True))
                histogram.add_metric([backend, load], buckets, sum_value=None)
            up_to = cumulative(recent[backend], latency, loaded)
            for percent in PERCENTILES:
                if seconds := percentile(up_to, percent):
                    gauge.add_metric([backend, load, str(percent)], seconds)
        yield from (histogram, gauge)


def _batches(session: Session) -> Iterator[Metric]:
    kept = select(Batch.status, func.count()).where(IS_KEPT).group_by(Batch.status)
    counts = dict(session.execute(kept).all())
    by_status = {status.value: counts.get(status, 0) for status in Status}
    yield _gauge("batches", "All batches.", "status", by_status)

    def count(condition: ColumnElement[bool]) -> int | None:
        unended = Batch.status.in_([status for status in Status if status not in ENDED])
        return session.scalar(select(func.count()).where(unended, condition))

    text = "Batches that are held, since a line of theirs may crash an engine."
    yield _single("held_batches", text, count(Batch.held_at.is_not(None)))
    text = "Batches that a worker failed to read or to finalize, and will try again."
    yield _single("stuck_batches", text, count(Batch.step_failures > 0))


def _contract(session: Session) -> Iterator[Metric]:
    live = live_version(session)
    yield _single("contract_version", "The live version.", live.version)
    text = "Backends on which it does worse than the version before."
    yield _single("contract_regressions", text, len(regressions(session, live)))


def _gauge(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"slackwater_{name}", text, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge


def _single(name: str, text: str, value: float | None) -> Metric:
    return GaugeMetricFamily(f"slackwater_{name}", text, value or 0)
