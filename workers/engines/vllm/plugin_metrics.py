"""Read the plugin's part of vLLM's `/metrics` page."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise

from app.backends.costs import Costs
from slackwater_vllm.report import BUCKET_SECONDS, GAUGES, INFO, METRIC_PREFIX, Mode
from slackwater_vllm.settings import PluginSettings
from workers.engines.vllm.page import Point, find_series
from workers.governor.signals import Histogram, PluginSample

_LONGEST_LABEL = 500
_LATENCIES = [f"chat_{n}_seconds_{part}" for n in ("ttft", "tpot") for part in ("bucket", "sum")]
COST_GAUGES = ("step_seconds", "prompt_token_seconds", "output_token_seconds")
PLUGIN_SERIES = [METRIC_PREFIX + name for name in (*GAUGES, INFO, *_LATENCIES)]


def parse_plugin(page: str) -> PluginSample | None:
    """None if the engine has no plugin, or one whose series cannot be read."""
    series = find_series(page, METRIC_PREFIX, r"\w+")
    ranks: defaultdict[str | None, dict[str, float]] = defaultdict(dict)
    for name in GAUGES:
        for point in series[name]:
            ranks[point.labels.get("engine")][name] = point.value
    if not ranks:
        return None
    try:
        ttft, tpot = _histogram(series, "ttft"), _histogram(series, "tpot")
    except (KeyError, ValueError):
        return None
    # A rank that has stopped has the most to say.
    info = min(
        (point.labels for point in series[INFO] if point.value),
        key=lambda labels: ranks.get(labels.get("engine"), {}).get("active") != 0,
        default={},
    )
    version, release, reason = (
        "".join(filter(str.isprintable, info.get(name, "")[:_LONGEST_LABEL]))
        for name in ("version", "release", "reason")
    )
    found = plugin_sample(list(ranks.values()), ttft, tpot)
    return replace(found, version=version, release=release, reason=reason)


def plugin_sample(ranks: list[dict[str, float]], ttft: Histogram, tpot: Histogram) -> PluginSample:
    """From the gauges of each rank."""
    states = {gauges.get("active") for gauges in ranks}
    if states != {1}:
        return PluginSample(False if 0 in states else None, ttft=ttft, tpot=tpot)

    def total(name: str) -> int:
        return int(sum(gauges.get(name, 0) for gauges in ranks))

    settings = set(map(PluginSettings.from_numbers, ranks))
    modes = [mode for mode in Mode if any(gauges.get("mode") == mode for gauges in ranks)]
    # Work goes on while any rank takes it.
    working = [mode for mode in modes if mode < Mode.CHAT_OVER_BOUND]
    return PluginSample(
        active=True,
        settings=settings.pop() if len(settings) == 1 else None,
        mode=max(working or modes, default=Mode.NO_CHAT),
        chat_requests=total("chat_requests"),
        batch_requests=total("batch_requests"),
        batch_running=total("batch_running"),
        batch_served=total("batch_served"),
        schedules=total("schedules"),
        admission_only=total("admission_only") > 0,
        max_queued_requests=total("max_queued_requests") // len(ranks),
        max_queued_tokens=total("max_queued_tokens") // len(ranks),
        costs=Costs(*(ranks[0].get(name, 0.0) for name in COST_GAUGES)),
        ttft=ttft,
        tpot=tpot,
    )


def _histogram(series: defaultdict[str, list[Point]], latency: str) -> Histogram:
    up_to: Counter[float] = Counter()
    for point in series[f"chat_{latency}_seconds_bucket"]:
        up_to[float(point.labels["le"])] += int(point.value)
    # Each count goes by its edge, so a plugin of another version may have other buckets.
    counts = [0.0] * (len(BUCKET_SECONDS) + 1)
    for (_, below), (edge, count) in pairwise([(0.0, 0), *sorted(up_to.items())]):
        counts[bisect_left(BUCKET_SECONDS, edge)] += count - below
    return Histogram(tuple(counts), sum(p.value for p in series[f"chat_{latency}_seconds_sum"]))
