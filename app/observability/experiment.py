"""What control windows have measured, and how much of each engine batch work has used."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from sqlalchemy.orm import Session

from app.backends.costs import engine_seconds
from app.backends.models import Backend
from app.experiment.slowdown import measure
from app.experiment.store import blocks_of
from app.infra.db import now

# A breach that has been mended must soon leave the figures, and a scrape must stay quick.
_RECENT_SECONDS, _RECENT_BLOCKS = 6 * 3600, 30
_PARTS = {
    "ratio": ("chat_slowdown", "Chat's latency with batch work, over that in control windows."),
    "low": ("chat_slowdown_low", "The low end of its 95% interval."),
    "high": ("chat_slowdown_high", "The high end of its 95% interval."),
    "bound": ("chat_slowdown_bound", "The highest slowdown that the contract allows."),
}


def experiment_metrics(session: Session, backends: list[Backend]) -> Iterator[Metric]:
    """What was not measured has no series."""
    gauges = {
        part: GaugeMetricFamily(f"slackwater_{name}", text, labels=["backend", "figure", "clock"])
        for part, (name, text) in _PARTS.items()
    }
    text = "The estimated time of a full engine that one token takes."
    costs = GaugeMetricFamily("slackwater_token_cost_seconds", text, labels=["backend", "token"])
    since = now(session) - _RECENT_SECONDS
    for backend in backends:
        found = measure(blocks_of(session, backend.name, since, most=_RECENT_BLOCKS))
        for figure, ratio in found.figures().items():
            for part, gauge in gauges.items():
                if value := getattr(ratio, part):
                    gauge.add_metric([backend.name, figure, found.clocks[-1]], value)
        for token, counts in (("input", (1, 0)), ("output", (0, 1))):
            if seconds := engine_seconds(backend.learned, *counts):
                costs.add_metric([backend.name, token], seconds)
    yield from (*gauges.values(), costs)
