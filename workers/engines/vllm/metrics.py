"""Read vLLM's `/metrics` page."""

from dataclasses import dataclass

from workers.engines.vllm.client import Client
from workers.engines.vllm.page import Point, find_series
from workers.engines.vllm.plugin_metrics import PLUGIN_SERIES, parse_plugin
from workers.governor.signals import EngineSample

_NAMES = """
    num_requests_running num_requests_waiting num_requests_waiting_by_reason kv_cache_usage_perc
    generation_tokens_total prompt_tokens_total prompt_tokens_by_source_total
    prefix_cache_queries_total prefix_cache_hits_total iteration_tokens_total_count
    time_to_first_token_seconds_sum time_to_first_token_seconds_count
    inter_token_latency_seconds_sum inter_token_latency_seconds_count
    request_time_per_output_token_seconds_sum request_time_per_output_token_seconds_count
    cache_config_info lora_requests_info
"""
_PATTERN = "|".join([*_NAMES.split(), "start_time_seconds"])
WHOLE_PAGE = "/metrics"
# With the slash, Prometheus's own handler answers, and it renders only the series that are named.
# That takes a quarter of the time from the API server, which chat goes through too.
SHORT_PAGE = "/metrics/?name%5B%5D=process_start_time_seconds" + "".join(
    f"&name%5B%5D={name}" for name in (*(f"vllm:{n}" for n in _NAMES.split()), *PLUGIN_SERIES)
)


@dataclass(eq=False)
class Scraper:
    client: Client
    has_short_page: bool = True

    async def page(self) -> str:
        if self.has_short_page:
            page = await self.client.page(SHORT_PAGE, absent_on_error=True)
            if "\nvllm:num_requests_running" in "\n" + page:
                return page
        page = await self.client.page(WHOLE_PAGE)
        # A proxy may not pass the short one, and a vLLM with several API servers leaves it empty.
        self.has_short_page = False
        return page


def parse_metrics(page: str) -> EngineSample | None:
    """Return what the page says, or None if it is not vLLM's."""
    found = find_series(page, "(?:vllm:|process_)", _PATTERN)
    if not (ranks := len(found["num_requests_running"])):
        return None

    def total(name: str, label: str = "") -> float:
        return sum(value for value, labels in found[name] if label in labels)

    def largest(name: str) -> Point:
        return max(found[name], key=lambda point: point.value, default=Point(0.0, ""))

    # Every set of adapters ever seen stays on the page, valued at the time it was last true.
    cache, lora = largest("cache_config_info").labels, largest("lora_requests_info").labels
    adapters = f"{lora.get('running_lora_adapters', '')},{lora.get('waiting_lora_adapters', '')}"
    # Several API servers each count the same step. Their page is known by its lack of a process.
    counts_steps = found["start_time_seconds"] and found["iteration_tokens_total_count"]
    return EngineSample(
        running=int(total("num_requests_running")),
        waiting=int(total("num_requests_waiting")),
        deferred=int(total("num_requests_waiting_by_reason", 'reason="deferred"')),
        kv_usage=largest("kv_cache_usage_perc").value,
        ranks=ranks,
        generated_tokens=total("generation_tokens_total"),
        prompt_tokens=total("prompt_tokens_total"),
        computed_tokens=total("prompt_tokens_by_source_total", 'source="local_compute"'),
        admitted_tokens=total("prefix_cache_queries_total") - total("prefix_cache_hits_total"),
        first_tokens=total("time_to_first_token_seconds_count"),
        first_token_seconds=total("time_to_first_token_seconds_sum"),
        token_gaps=total("inter_token_latency_seconds_count"),
        token_gap_seconds=total("inter_token_latency_seconds_sum"),
        finished=total("request_time_per_output_token_seconds_count"),
        finished_tpot_seconds=total("request_time_per_output_token_seconds_sum"),
        steps=total("iteration_tokens_total_count") if counts_steps else None,
        started_at=largest("start_time_seconds").value or None,
        block_size=_count(cache, "block_size"),
        kv_tokens=_kv_tokens(cache, ranks),
        prefix_caching=cache.get("enable_prefix_caching") == "True",
        max_adapters=_count(lora, "max_lora"),
        adapters=frozenset(filter(None, adapters.split(","))),
        plugin=parse_plugin(page),
    )


def _count(labels: dict[str, str], name: str) -> int | None:
    written = labels.get(name, "")
    return (int(written) or None) if written.isdecimal() else None


def _kv_tokens(cache: dict[str, str], ranks: int) -> int | None:
    """Those of one rank. vLLM sums the blocks over the ranks, and not the tokens."""
    blocks, block_size = _count(cache, "num_gpu_blocks"), _count(cache, "block_size")
    # An embedding model keeps no KV, and reports one block.
    if not blocks or blocks <= ranks or not block_size:
        return None
    return _count(cache, "kv_cache_size_tokens") or blocks // ranks * block_size
