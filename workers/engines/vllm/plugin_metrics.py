"""Read the plugin's part of vLLM's `/metrics` page."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from slackwater_vllm.report import BUCKET_SECONDS, GAUGES, INFO, METRIC_PREFIX
from workers.governor.signals import Latency, PluginSample

_LONGEST_LABEL = 500
_PARTS = ("seconds_bucket", "seconds_sum", "alone_seconds_total")
PLUGIN_SERIES = [
    METRIC_PREFIX + name
    for name in (
        *GAUGES,
        INFO,
        *(f"chat_{one}_{part}" for one in ("ttft", "tpot") for part in _PARTS),
    )
]


def parse_plugin(page: str) -> PluginSample | None:
    """None if the engine has no plugin, or one whose series cannot be read."""
    if METRIC_PREFIX not in page:
        return None
    text = "\n".join(line for line in page.splitlines() if line.startswith(METRIC_PREFIX))
    series: defaultdict[str, list[Sample]] = defaultdict(list)
    ranks: defaultdict[str | None, dict[str, float]] = defaultdict(dict)
    try:
        for family in text_string_to_metric_families(text):
            for sample in [one for one in family.samples if math.isfinite(one.value)]:
                name = sample.name.removeprefix(METRIC_PREFIX)
                series[name].append(sample)
                if name in GAUGES:
                    ranks[sample.labels.get("engine")][name] = sample.value
        ttft, tpot = (
            _latency(*(series[f"chat_{name}_{part}"] for part in _PARTS))
            for name in ("ttft", "tpot")
        )
    except (KeyError, ValueError):
        return None
    if not ranks:
        return None
    # A rank that has stopped has the most to say.
    info = min(
        (sample.labels for sample in series[INFO] if sample.value),
        key=lambda labels: ranks.get(labels.get("engine"), {}).get("active") != 0,
        default={},
    )
    release, reason = (
        "".join(filter(str.isprintable, info.get(name, "")[:_LONGEST_LABEL]))
        for name in ("release", "reason")
    )
    return replace(
        PluginSample.of(list(ranks.values()), ttft, tpot), release=release, reason=reason
    )


def _latency(buckets: list[Sample], sums: list[Sample], alone: list[Sample]) -> Latency:
    up_to: Counter[float] = Counter()
    for sample in buckets:
        up_to[float(sample.labels["le"])] += int(sample.value)
    # Each count goes by its edge, so a plugin of another version may have other buckets.
    counts = [0.0] * (len(BUCKET_SECONDS) + 1)
    for (_, below), (edge, count) in pairwise([(0.0, 0), *sorted(up_to.items())]):
        counts[bisect_left(BUCKET_SECONDS, edge)] += count - below
    seconds, seconds_alone = (sum(one.value for one in part) for part in (sums, alone))
    return Latency(sum(counts), seconds, seconds_alone, tuple(counts))
