"""Read how busy a backend is, whichever engine or router answers at its URL."""

import json
import re
import time
from dataclasses import replace
from typing import NamedTuple

from app.backends.engines import Engine, Gauges
from workers.engines.vllm.client import Client
from workers.engines.vllm.metrics import WHOLE_PAGE, Scraper, parse_metrics
from workers.engines.vllm.page import find_series
from workers.engines.vllm.replicas import Balancer, Replicas
from workers.governor.reserves import KV_ADMIT
from workers.governor.signals import EngineSample, Load

# The router of vLLM's production-stack gives its own count for each replica under vLLM's name.
_STACK_ROUTER = "vllm:num_requests_running{server="
# A replica may run so many times what its page shows, which is a step behind the router.
_UNSHOWN = 1.25
# A count beyond this is nonsense.
_MOST_REQUESTS = 10**9
# `vllm-router` lists its replicas here, and passes `/metrics` on to one of them.
_WORKERS_ROUTE = "/workers"


class Reading(NamedTuple):
    sample: EngineSample | None = None
    load: Load | None = None


class LoadReader:
    def __init__(self, client: Client, is_vllm_router: bool | None = None) -> None:
        self.client = client
        self.is_vllm_router = is_vllm_router  # None until it has been asked.
        self._scraper, self._replicas, self._balancer = Scraper(client), Replicas(), Balancer()
        self._questions_ended = 0  # This is as of the reading before.

    async def read(self, engine: Engine, plugin_declared: bool = False) -> Reading:
        """Raise a `Failure` if the backend cannot say now, and may later."""
        if engine.gauges:
            return parse_page(await self.client.page(WHOLE_PAGE), engine)
        client, workers = self.client, ""
        ended, self._questions_ended = self._questions_ended, client.questions_ended
        # This comes first, since the router counts a reading of /metrics as a request too.
        if self.is_vllm_router is not False:
            workers = await client.page(_WORKERS_ROUTE, absent_on_error=True)
        questions = client.questions_asked - ended
        reading = parse_page(await self._scraper.page(), engine)
        load = parse_workers(workers, reading.sample)
        self.is_vllm_router = self.is_vllm_router or load is not None
        if load is None and reading.sample:
            return Reading(self._balancer.add(time.monotonic(), reading.sample))
        if load is None or load.replicas < 2:
            return reading
        self._replicas.follow(client.replicas(_worker_urls(workers)))
        if (sample := reading.sample) and sample.plugin:
            plugin = await self._replicas.plugin(sample.plugin, plugin_declared)
            sample = replace(sample, plugin=plugin)
        # Some of the router's policies count nothing, and none says what a step costs.
        has_plugin = sample and sample.plugin and sample.plugin.active is not False
        if sample and not has_plugin and (whole := await self._replicas.sample()):
            return Reading(replace(whole, plugin=sample.plugin))
        return Reading(sample, replace(load, own_questions=questions))

    def passes_priority(self, path: str) -> bool:
        """`vllm-router` keeps only the fields that it knows of a request for embeddings."""
        return not (self.is_vllm_router and path == "/v1/embeddings")


def parse_page(page: str, engine: Engine) -> Reading:
    if engine.gauges:
        return Reading(load=_parse_gauges(page, engine.gauges))
    if _STACK_ROUTER in page:
        counts = _values(page, _STACK_ROUTER.partition("{")[0])
        return Reading(load=Load(sum(counts), by_replica=tuple(counts)))
    return Reading(parse_metrics(page))


def parse_workers(text: str, one_replica: EngineSample | None) -> Load | None:
    try:
        workers = json.loads(text)["workers"]
        counts = [int(worker["load"]) for worker in workers if worker["is_healthy"]]
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None
    load = Load(sum(counts), by_replica=tuple(counts))
    if one_replica is None or load.lacking(one_replica.running):
        return load
    # vLLM shows a queue only after its next step, and a full KV cache is as good as a queue.
    unstarted = min(counts, default=0) - int(one_replica.running * _UNSHOWN) - 2
    is_full = one_replica.kv_usage > KV_ADMIT
    return replace(load, waiting=max(one_replica.waiting, unstarted, int(is_full)))


def _worker_urls(text: str) -> list[str]:
    """Those of the healthy replicas, from a page that `parse_workers` has taken."""
    workers = [worker for worker in json.loads(text)["workers"] if worker["is_healthy"]]
    # The router lists each data-parallel rank, as `URL@RANK`.
    return sorted({re.sub(r"@\d+$", "", str(worker.get("url"))) for worker in workers})


def _parse_gauges(page: str, gauges: Gauges) -> Load | None:
    running, waiting = (
        _values(page, name, gauges.ignored_labels) for name in (gauges.running, gauges.waiting)
    )
    if not (running or waiting):
        return None
    runs, waits = sum(running), sum(waiting)
    slots = runs if gauges.waiting_means_full and waits else None
    return Load(runs + waits, waits, gauges.lag_s, slots)


def _values(page: str, name: str, ignored_labels: str | None = None) -> list[int]:
    return [
        int(value)
        for value, labels in find_series(page, "", name)[name]
        if 0 <= value < _MOST_REQUESTS
        and not (ignored_labels and re.search(ignored_labels, labels))
    ]
