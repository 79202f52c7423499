"""Read vLLM's `/metrics` page.

This runs 20 times a second, and a whole page is 50 kB, nearly all of it histogram buckets.
So one regular expression picks out the few lines that matter. It takes 0.16 ms of CPU time for a
real page. `prometheus_client` takes 16 ms, or 1.1 ms if it is given those lines alone.
"""

import math
import re
from collections import defaultdict

from workers.engines.vllm.plugin_metrics import PLUGIN_SERIES, parse_plugin
from workers.governor.signals import EngineSample

_NAMES = """
    num_requests_running num_requests_waiting num_requests_waiting_by_reason
    kv_cache_usage_perc gpu_cache_usage_perc
    generation_tokens_total prompt_tokens_total prompt_tokens_by_source_total
    prefix_cache_queries_total prefix_cache_hits_total
    gpu_prefix_cache_queries_total gpu_prefix_cache_hits_total iteration_tokens_total_count
    time_to_first_token_seconds_sum time_to_first_token_seconds_count
    inter_token_latency_seconds_sum inter_token_latency_seconds_count
    time_per_output_token_seconds_sum time_per_output_token_seconds_count
    request_time_per_output_token_seconds_sum request_time_per_output_token_seconds_count
    cache_config_info lora_requests_info
"""
WHOLE_PAGE = "/metrics"
# With the slash, Prometheus's own handler answers, and it renders only the series that are named.
# That takes a quarter of the time from the API server, which chat goes through too.
SHORT_PAGE = "/metrics/?name%5B%5D=process_start_time_seconds" + "".join(
    f"&name%5B%5D={name}" for name in (*(f"vllm:{one}" for one in _NAMES.split()), *PLUGIN_SERIES)
)
_SERIES = re.compile(
    rf"\n(?:vllm:|process_)({'|'.join(_NAMES.split())}|start_time_seconds)(\{{.*\}})? (\S+)"
)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')

_Series = list[tuple[str, float]]


def parse_metrics(text: str) -> EngineSample | None:
    """Return what the page says, or None if it is not vLLM's."""
    found: defaultdict[str, _Series] = defaultdict(list)
    for name, labels, written in _SERIES.findall("\n" + text):
        try:
            value = float(written)
        except ValueError:
            continue
        if math.isfinite(value):
            found[name].append((labels, value))
    if not found["num_requests_running"]:
        return None

    def values(name: str, older_name: str = "") -> list[float]:
        # Some versions export a series under both its names.
        return [value for _, value in found[name] or found[older_name]]

    def total(name: str, older_name: str = "") -> float:
        return sum(values(name, older_name))

    def labelled(name: str, label: str) -> list[float]:
        return [value for labels, value in found[name] if label in labels]

    computed = labelled("prompt_tokens_by_source_total", 'source="local_compute"')
    queries = total("prefix_cache_queries_total", "gpu_prefix_cache_queries_total")
    hits = total("prefix_cache_hits_total", "gpu_prefix_cache_hits_total")
    cache = _labels_of_largest(found["cache_config_info"])
    # Every set of adapters ever seen stays on the page, valued at the time it was last true.
    adapters = _labels_of_largest(found["lora_requests_info"])
    ranks = len(found["num_requests_running"])
    started_at = max(values("start_time_seconds"), default=None)
    # Several API servers each count the same step. Their page is known by its lack of a process.
    steps = values("iteration_tokens_total_count") if started_at is not None else []
    return EngineSample(
        running=int(total("num_requests_running")),
        waiting=int(total("num_requests_waiting")),
        deferred=int(sum(labelled("num_requests_waiting_by_reason", 'reason="deferred"'))),
        kv_usage=max(values("kv_cache_usage_perc", "gpu_cache_usage_perc"), default=0.0),
        ranks=ranks,
        generated_tokens=total("generation_tokens_total"),
        prompt_tokens=total("prompt_tokens_total"),
        computed_tokens=sum(computed) if computed else total("prompt_tokens_total") - hits,
        admitted_tokens=queries - hits,
        first_tokens=total("time_to_first_token_seconds_count"),
        first_token_seconds=total("time_to_first_token_seconds_sum"),
        token_gaps=total(
            "inter_token_latency_seconds_count", "time_per_output_token_seconds_count"
        ),
        token_gap_seconds=total(
            "inter_token_latency_seconds_sum", "time_per_output_token_seconds_sum"
        ),
        finished=total("request_time_per_output_token_seconds_count"),
        finished_tpot_seconds=total("request_time_per_output_token_seconds_sum"),
        steps=sum(steps) if steps else None,
        started_at=started_at,
        block_size=_count(cache, "block_size"),
        kv_tokens=_kv_tokens(cache, ranks),
        prefix_caching=cache.get("enable_prefix_caching") == "True",
        max_adapters=_count(adapters, "max_lora"),
        adapters=_names(adapters, "running_lora_adapters", "waiting_lora_adapters"),
        plugin=parse_plugin(text),
    )


def _labels_of_largest(series: _Series) -> dict[str, str]:
    if not series:
        return {}
    labels, _ = max(series, key=lambda sample: sample[1])
    return dict(_LABEL.findall(labels))


def _count(labels: dict[str, str], name: str) -> int | None:
    written = labels.get(name, "")
    return (int(written) or None) if written.isdecimal() else None


def _names(labels: dict[str, str], *names: str) -> frozenset[str]:
    return frozenset(one for name in names for one in labels.get(name, "").split(",") if one)


def _kv_tokens(cache: dict[str, str], ranks: int) -> int | None:
    """Those of one rank. vLLM sums the blocks over the ranks, and not the tokens."""
    blocks, block_size = _count(cache, "num_gpu_blocks"), _count(cache, "block_size")
    # An embedding model keeps no KV, and reports one block.
    if not blocks or blocks <= ranks or not block_size:
        return None
    return _count(cache, "kv_cache_size_tokens") or blocks // ranks * block_size
