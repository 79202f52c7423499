"""Publish the scheduler's reports on `/metrics`. vLLM loads this in its API server."""

import json
import logging
from functools import cache
from typing import Any

from prometheus_client import Counter, Gauge, Histogram
from vllm.v1.metrics.loggers import StatLoggerBase

from slackwater_vllm.engine.scheduler import REPORT_PREFIX
from slackwater_vllm.report import BUCKET_SECONDS, GAUGES, METRIC_PREFIX, Report

log = logging.getLogger("vllm.slackwater")

_LATENCIES = {"ttft": "Chat's time to first token", "tpot": "Each chat's time per output token"}


class StatLogger(StatLoggerBase):  # type: ignore[misc]
    """An exception from here would stop the API server, so none gets out."""

    def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
        self._rank, self._enabled = str(engine_index), False
        try:
            if "slackwater_vllm" in str(vllm_config.scheduler_config.scheduler_cls):
                self._publish(Report({"active": -1}))
                self._enabled = True
        except Exception:
            log.exception("Slackwater's plugin cannot publish its metrics.")

    def record(self, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
        if not (self._enabled and scheduler_stats):
            return
        try:
            carrier = scheduler_stats.waiting_lora_adapters
            for key in [key for key in carrier if key.startswith(REPORT_PREFIX)]:
                del carrier[key]
                self._publish(Report(**json.loads(key.removeprefix(REPORT_PREFIX))))
        except Exception:
            log.exception("Slackwater's plugin cannot publish its metrics.")

    def log_engine_initialized(self) -> None:
        """vLLM requires this method, and we have nothing to say then."""

    def _publish(self, report: Report) -> None:
        for name, value in report.gauges.items():
            _gauge(name).labels(self._rank).set(value)
        for name, samples in report.latencies.items():
            measured, alone = (one.labels(self._rank) for one in _latency(name))
            for seconds, seconds_alone in samples:
                measured.observe(seconds)
                alone.inc(seconds_alone)


@cache
def _gauge(name: str) -> Gauge:
    return Gauge(METRIC_PREFIX + name, GAUGES[name], ["engine"], multiprocess_mode="mostrecent")


@cache
def _latency(name: str) -> tuple[Any, Any]:
    stem, text = f"{METRIC_PREFIX}chat_{name}", _LATENCIES[name]
    return (
        Histogram(f"{stem}_seconds", f"{text}.", ["engine"], buckets=BUCKET_SECONDS),
        Counter(f"{stem}_alone_seconds", f"{text} with no batch work, estimated.", ["engine"]),
    )
