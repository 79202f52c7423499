"""The metrics of the forecast, for alerts and for autoscalers."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from sqlalchemy import case, func, select
from sqlalchemy.orm import Session

from app.backends.repository import served_models
from app.forecast.models import Forecaster
from app.infra.db import NOW
from app.ledger.backlog import IS_ACTIVE
from app.ledger.models import DEADLINE, Batch, BatchForecast

_DEMAND = {
    "backlog_engine_hours": "How long one engine without chat would take for the unfinished work.",
    "late_engine_hours": "The part of it that the present replicas would not do in time.",
}
_EXPECTED = func.coalesce(BatchForecast.expected_at, BatchForecast.earliest_at)
# As in `Ends.outlook`.
_OUTLOOK = case(
    ((DEADLINE < NOW) | (_EXPECTED > DEADLINE), "late"),
    (BatchForecast.latest_at <= DEADLINE, "on_time"),
    else_="at_risk",
).label("outlook")


def demand_metrics(session: Session) -> Iterator[Metric]:
    """Every known model has a series, since an autoscaler takes a missing one for an error."""
    state = session.get_one(Forecaster, 1)
    models = set(served_models(session)).union(state.demand, *state.group_models.values())
    for column, (name, text) in enumerate(_DEMAND.items()):
        gauge = GaugeMetricFamily(f"slackwater_{name}", text, labels=["model"])
        for model in sorted(models):
            gauge.add_metric([model], state.demand.get(model, (0, 0))[column])
        yield gauge


def outlook_metric(session: Session, only: str | None) -> Metric:
    text, labels = "Batches by their forecast.", ["tenant", "outlook"]
    gauge = GaugeMetricFamily("slackwater_tenant_batches", text, labels=labels)
    batches = select(Batch.tenant, _OUTLOOK).join(BatchForecast).where(IS_ACTIVE).subquery()
    for tenant, outlook, count in session.execute(
        select(batches, func.count()).group_by(*batches.c)
    ):
        if only in (None, tenant):
            gauge.add_metric([tenant, outlook], count)
    return gauge
