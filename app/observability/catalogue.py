"""Every metric that the service has, and the page on which a scrape's values are gathered."""

from collections.abc import Iterable

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

_GAUGES = {
    "part_up": "Whether a part of the service answers.",
    "dispatcher_slots": "How many backends the workers can feed.",
    "backend_watched": "Whether a worker reports on it.",
    "backend_active": "Whether it is neither held nor draining.",
    "backend_held": "Whether an operator has stopped batch work.",
    "backend_up": "Whether it answers.",
    "backend_warnings": "As `slackwater backends` shows them.",
    "backend_open_sequences": "Batch sequences that are open at the backend.",
    "backend_chat_sequences": "Interactive sequences at the backend.",
    "backend_allowance": "How much of the bound is spent, as a factor on what is predicted safe.",
    "token_cost_seconds": "The estimated time of a full engine that one token takes.",
    "chat_ttft_percentile_seconds": "Chat's TTFT, over the last 5m.",
    "chat_tpot_percentile_seconds": "Chat's TPOT, over the last 5m.",
    "chat_slowdown": "Chat's latency with batch work, over that in control windows.",
    "chat_slowdown_low": "The low end of its 95% interval.",
    "chat_slowdown_high": "The high end of its 95% interval.",
    "chat_slowdown_bound": "The highest slowdown that the contract allows.",
    "batches": "All batches.",
    "held_batches": "Batches that are held, since a line of theirs may crash an engine.",
    "stuck_batches": "Batches that a worker failed to read or to finalize, and will try again.",
    "queued_batches": "Batches that are being read or run.",
    "queued_requests": "Their unfinished requests.",
    "queued_tokens": "The estimated prompt tokens of those requests.",
    "queued_webhooks": "Events that an endpoint has yet to accept.",
    "flex_queued_requests": "Those that have not ended.",
    "flex_longest_wait_seconds": "Among those requests.",
    "backlog_engine_hours": "How long one engine without chat would take for the unfinished work.",
    "late_engine_hours": "The part of it that the present replicas would not do in time.",
    "tenant_queued_requests": "Those that have not ended.",
    "tenant_batches": "Batches by their forecast.",
    "contract_version": "The live version.",
    "contract_regressions": "Backends on which it does worse than the version before.",
}
_COUNTERS = {
    "backend_seconds": "Time watched, by why no more was being sent.",
    "answers": "Requests that the backend has answered.",
    "input_tokens": "Prompt tokens of those answers.",
    "output_tokens": "Output tokens of those answers.",
    "pauses": "Requests that were closed to give way.",
    "chat_seconds": "Time in which chat was running.",
    "spare_seconds": "Time in which the engine was seen to have no chat.",
    "flex_requests": "Flex requests that have ended.",
    "flex_tokens": "Of the answered flex requests.",
    "tenant_requests": "Requests that have ended.",
    "tenant_tokens": "Of the answered requests.",
}
_SUMMARIES = {
    "chat_ttft_seconds": "Chat's time to first token.",
    "chat_tpot_seconds": "Chat's time per output token.",
}
_HISTOGRAMS = {
    "chat_ttft_measured_seconds": "Chat's TTFT.",
    "chat_tpot_measured_seconds": "Chat's TPOT.",
    "flex_wait_seconds": "How long they waited for the engine.",
}
_KINDS = {"gauge": _GAUGES, "counter": _COUNTERS, "summary": _SUMMARIES, "histogram": _HISTOGRAMS}


class MetricsPage(Collector):
    """It has those metrics whose names begin with `prefix`."""

    def __init__(self, prefix: str = "") -> None:
        self._families = {
            name: Metric(f"slackwater_{name}", text, kind)
            for kind, texts in _KINDS.items()
            for name, text in texts.items()
            if name.startswith(prefix)
        }

    def add(self, name: str, value: float, suffix: str = "", /, **labels: str) -> None:
        family = self._families[name]
        suffix = "_total" if family.type == "counter" else suffix
        family.add_sample(family.name + suffix, labels, value)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()
