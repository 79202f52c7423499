"""The `/metrics` page, under vLLM's names. Histograms have only the `+Inf` bucket."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import accumulate

from bench.engine.server.live import LiveEngine
from slackwater_vllm.report import BUCKET_SECONDS, GAUGES, INFO, METRIC_PREFIX, VERSION
from workers.engines.vllm.plugin_metrics import COST_GAUGES
from workers.governor.signals import PluginSample


def render(engine: LiveEngine) -> str:
    counters, profile = engine.core.counters, engine.core.profile
    lines = [f"process_start_time_seconds {engine.started_at}"]

    def line(name: str, value: float, **labels: object) -> None:
        labels = {"engine": 0, "model_name": engine.model, **labels}
        pairs = (f"{k}={json.dumps(str(v), ensure_ascii=False)}" for k, v in sorted(labels.items()))
        lines.append(f"vllm:{name}{{{','.join(pairs)}}} {float(value)}")

    def histogram(name: str, count: float, total: float) -> None:
        line(f"{name}_bucket", count, le="+Inf")
        line(f"{name}_count", count)
        line(f"{name}_sum", total)

    computed = counters.computed_prompt_tokens
    line("num_requests_running", counters.running)
    line("num_requests_waiting", counters.waiting)
    line("kv_cache_usage_perc", counters.kv_usage)
    line("prefix_cache_queries_total", counters.cache_queries)
    line("prefix_cache_hits_total", counters.cache_hits)
    line("num_preemptions_total", counters.preemptions)
    line("prompt_tokens_total", counters.prompt_tokens)
    line("prompt_tokens_by_source_total", computed, source="local_compute")
    line(
        "prompt_tokens_by_source_total", counters.prompt_tokens - computed, source="local_cache_hit"
    )
    line("generation_tokens_total", counters.generated_tokens)
    for reason in ("stop", "length", "abort"):
        line("request_success_total", engine.finish_reasons[reason], finished_reason=reason)
    histogram("iteration_tokens_total", counters.steps, computed + counters.generated_tokens)
    histogram("time_to_first_token_seconds", counters.first_tokens, counters.first_token_seconds)
    histogram("inter_token_latency_seconds", counters.token_gaps, counters.token_gap_seconds)
    for name, total in engine.finished_totals.items():
        histogram(name, engine.finish_reasons.total(), total)
    lines.append(
        f'vllm:cache_config_info{{block_size="{profile.block_size}",'
        f'enable_prefix_caching="{profile.prefix_caching}",engine="0",'
        f'num_gpu_blocks="{profile.kv_tokens // profile.block_size}"}} 1.0'
    )
    if plugin := engine.core.sample().plugin:
        lines += _plugin_lines(plugin)
    return "\n".join(lines) + "\n"


def _plugin_lines(plugin: PluginSample) -> Iterator[str]:
    gauges = {**asdict(plugin), **(asdict(plugin.settings) if plugin.settings else {})}
    gauges |= zip(COST_GAUGES, plugin.costs or (), strict=False)
    gauges["active"] = -1 if plugin.active is None else plugin.active
    for name in GAUGES if plugin.active else ["active"]:
        yield f'{METRIC_PREFIX}{name}{{engine="0"}} {float(gauges.get(name) or 0)}'
    said = {"engine": "0", "version": VERSION, "release": plugin.release, "reason": plugin.reason}
    labels = ",".join(f"{name}={json.dumps(value)}" for name, value in said.items())
    yield f"{METRIC_PREFIX}{INFO}{{{labels}}} 1.0"
    for name, latency in (("ttft", plugin.ttft), ("tpot", plugin.tpot)):
        stem = f"{METRIC_PREFIX}chat_{name}"
        for edge, count in zip(
            (*BUCKET_SECONDS, "+Inf"), accumulate(latency.buckets), strict=False
        ):
            yield f'{stem}_seconds_bucket{{engine="0",le="{edge}"}} {count}'
        yield f'{stem}_seconds_sum{{engine="0"}} {latency.seconds}'
