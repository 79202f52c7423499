"""The plugin's part in vLLM's API server: it publishes the scheduler's reports on `/metrics`."""

import json
import logging
from functools import cache
from typing import Any

from prometheus_client import Gauge, Histogram
from vllm.v1.metrics.loggers import StatLoggerBase

from slackwater_vllm.engine import needs
from slackwater_vllm.report import (
    BUCKET_SECONDS,
    GAUGES,
    INFO,
    METRIC_PREFIX,
    REPORT_PREFIX,
    VERSION,
    PluginReport,
)

log = logging.getLogger("vllm.slackwater")

_LATENCIES = {"ttft": "Chat's time to first token", "tpot": "Each chat's time per output token"}


class StatLogger(StatLoggerBase):  # type: ignore[misc]
    """An exception from here would stop the API server, so none gets out."""

    def __init__(self, vllm_config: Any, engine_index: int = 0, *_: Any, **__: Any) -> None:
        self._config, self._rank = vllm_config, str(engine_index)
        self._enabled = self._expects_report = False
        self._reason: str | None = None
        self._lifted = [0, 0]
        try:
            if "slackwater_vllm" in str(vllm_config.scheduler_config.scheduler_cls):
                self._publish(PluginReport({"active": -1}))
                self._enabled = True
                # Of several API servers, each gets only some of the reports.
                self._expects_report = needs.api_servers(vllm_config) == 1
                if obstacle := needs.obstacle(vllm_config, in_api_server=True):
                    self._publish(PluginReport({"active": 0}, reason=obstacle))
                    self._enabled = False
        except Exception:
            log.exception("Slackwater's plugin cannot publish its metrics.")

    def record(
        self, scheduler_stats: Any = None, iteration_stats: Any = None, *_: Any, **__: Any
    ) -> None:
        if not (self._enabled and scheduler_stats):
            return
        try:
            carrier = scheduler_stats.waiting_lora_adapters
            for key in [key for key in carrier if key.startswith(REPORT_PREFIX)]:
                del carrier[key]
                report = PluginReport(**json.loads(key.removeprefix(REPORT_PREFIX)))
                self._lift_queue_limits(report)
                self._publish(report)
                self._expects_report = False
            if self._expects_report and iteration_stats:
                # A scheduler that paces reports with its first step.
                self._publish(PluginReport({"active": 0}, reason="it failed to start"))
                self._expects_report = False
        except Exception:
            log.exception("Slackwater's plugin cannot publish its metrics.")

    def log_engine_initialized(self) -> None:
        """vLLM requires this method, and we have nothing to say then."""

    def _lift_queue_limits(self, report: PluginReport) -> None:
        """The API server counts held batch work against its limits, and would refuse chat."""
        config, gauges = self._config.scheduler_config, report.gauges
        held = [int(gauges.get(name, 0)) for name in ("batch_requests", "batch_queued_tokens")]
        for name, now, before in zip(needs.QUEUE_LIMITS, held, self._lifted, strict=True):
            if limit := getattr(config, name, None):
                setattr(config, name, limit + now - before)
        self._lifted = held

    def _publish(self, report: PluginReport) -> None:
        for name, value in report.gauges.items():
            _gauge(name).labels(self._rank).set(value)
        if report.reason != self._reason:
            if self._reason is not None:
                _info().labels(self._rank, VERSION, needs.release(), self._reason).set(0)
            _info().labels(self._rank, VERSION, needs.release(), report.reason).set(1)
            self._reason = report.reason
        for name, samples in report.latencies.items():
            for seconds in samples:
                _latency(name).labels(self._rank).observe(seconds)


# vLLM loads this class even without the flag, so a newly required method must not stop it.
StatLogger.__abstractmethods__ = frozenset()


@cache
def _gauge(name: str) -> Gauge:
    return Gauge(METRIC_PREFIX + name, GAUGES[name], ["engine"], multiprocess_mode="mostrecent")


@cache
def _info() -> Gauge:
    text = "The plugin's version, vLLM's release, and why the plugin is off or only admits."
    labels = ["engine", "version", "release", "reason"]
    return Gauge(METRIC_PREFIX + INFO, text, labels, multiprocess_mode="mostrecent")


@cache
def _latency(name: str) -> Histogram:
    text = f"{_LATENCIES[name]}."
    return Histogram(
        f"{METRIC_PREFIX}chat_{name}_seconds", text, ["engine"], buckets=BUCKET_SECONDS
    )
