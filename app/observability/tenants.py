"""The metrics of each tenant, for batches and flex requests together."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from app.flex.models import FlexQueue
from app.flex.queues import depths_by
from app.history.models import Usage
from app.history.store import EVER
from app.history.usage import of_tenant, usage_by
from app.ledger.backlog import IS_ACTIVE
from app.ledger.models import Batch
from app.observability.deadlines import outlook_metric


def tenant_metrics(session: Session, only: str | None) -> Iterator[Metric]:
    requests = CounterMetricFamily(
        "slackwater_tenant_requests", "Requests that have ended.", labels=["tenant", "outcome"]
    )
    tokens = CounterMetricFamily(
        "slackwater_tenant_tokens", "Of the answered requests.", labels=["tenant", "direction"]
    )
    queued = GaugeMetricFamily(
        "slackwater_tenant_queued_requests", "Those that have not ended.", labels=["tenant"]
    )
    unfinished = func.sum(Batch.total - Batch.completed - Batch.failed)
    by_tenant = select(Batch.tenant, unfinished).where(IS_ACTIVE).group_by(Batch.tenant)
    waiting = Counter({tenant: int(count) for tenant, count in session.execute(by_tenant)})
    waiting.update({n: one.requests for n, one in depths_by(session, FlexQueue.tenant).items()})
    for (tenant,), sums in usage_by(session, (Usage.step == EVER) & of_tenant(only), Usage.tenant):
        requests.add_metric([tenant, "answered"], sums["answers"])
        requests.add_metric([tenant, "failed"], sums["failed"])
        for direction in ("input", "output"):
            tokens.add_metric([tenant, direction], sums[f"{direction}_tokens"])
        waiting.setdefault(tenant, 0)
    for tenant, count in sorted(waiting.items()):
        if only in (None, tenant):
            queued.add_metric([tenant], count)
    yield from (requests, tokens, queued, outlook_metric(session, only))
