"""The metrics of flex requests, by class."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from sqlalchemy.orm import Session

from app.history.models import Usage
from app.history.reading import Sums
from app.history.store import EVER
from app.history.usage import WAIT_EDGES, usage_by
from app.observability.queues import Depth

_OUTCOMES = {"answered": "answers"} | {name: name for name in ("failed", "refused", "withdrawn")}


def flex_metrics(session: Session, depths: list[Depth]) -> Iterator[Metric]:
    label = "queue_class"
    queued = GaugeMetricFamily(
        "slackwater_flex_queued_requests", "Those that have not ended.", labels=[label, "state"]
    )
    longest = GaugeMetricFamily(
        "slackwater_flex_longest_wait_seconds", "Among those requests.", labels=[label]
    )
    ended = CounterMetricFamily(
        "slackwater_flex_requests", "Flex requests that have ended.", labels=[label, "outcome"]
    )
    tokens = CounterMetricFamily(
        "slackwater_flex_tokens", "Of the answered flex requests.", labels=[label, "direction"]
    )
    waits = HistogramMetricFamily(
        "slackwater_flex_wait_seconds", "How long they waited for the engine.", labels=[label]
    )
    ever = usage_by(session, (Usage.step == EVER) & Usage.flex, Usage.queue_class)
    totals = defaultdict(Sums, {name: sums for (name,), sums in ever})
    for depth in depths:
        name, flex, sums = depth.queue_class, depth.flex, totals[depth.queue_class]
        queued.add_metric([name, "waiting"], flex.requests - flex.running)
        queued.add_metric([name, "running"], flex.running)
        longest.add_metric([name], flex.longest_wait_seconds)
        for outcome, figure in _OUTCOMES.items():
            ended.add_metric([name, outcome], sums[figure])
        for direction in ("input", "output"):
            tokens.add_metric([name, direction], sums[f"{direction}_tokens"])
        up_to = [(str(float(at)), sums["answers"] - sums[n]) for at, n in WAIT_EDGES.items()]
        waits.add_metric([name], [*up_to, ("+Inf", sums["answers"])], sums["wait_seconds"])
    yield from (queued, longest, ended, tokens, waits)
