"""Several replicas behind one URL, of which `/metrics` shows only one at a time."""

import asyncio
import time
from dataclasses import dataclass, replace
from typing import Any

from slackwater_vllm.settings import PluginSettings
from workers.engines.vllm.client import Client
from workers.engines.vllm.failures import Failure
from workers.engines.vllm.metrics import Scraper, parse_metrics
from workers.engines.vllm.plugin_metrics import parse_plugin
from workers.governor.signals import EngineSample, Histogram, PluginSample

# The router's own count is not read meanwhile, so one that has never answered is seldom tried.
_ANSWER_SECONDS, _RECHECK_SECONDS, _RETRY_SECONDS = 1.0, 2.0, 60.0
# A replica has gone once it has missed so many turns, which chance makes it do once in 160,000.
_MISSED_TURNS = 12
_SUMMED = (
    *("running", "ranks", "generated_tokens", "prompt_tokens", "computed_tokens"),
    *("admitted_tokens", "first_tokens", "first_token_seconds", "token_gaps", "token_gap_seconds"),
    *("finished", "finished_tpot_seconds"),
)


@dataclass(eq=False)
class _Replica(Scraper):
    plugin: PluginSample | None = None
    """The last that it has said. It is None until it has answered."""
    check_at: float = 0.0

    async def page(self) -> str:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await super().page()
        except (Failure, TimeoutError, ValueError):
            return ""

    async def check_plugin(self) -> None:
        if page := await self.page():
            reason = f"the replica {self.client.url} does not have it"
            self.plugin = parse_plugin(page) or PluginSample(active=False, reason=reason)
        self.check_at = time.monotonic() + (_RECHECK_SECONDS if self.plugin else _RETRY_SECONDS)


class Replicas:
    """Asks those that a router lists."""

    def __init__(self) -> None:
        self._replicas: dict[Client, _Replica] = {}
        self._sum_at = 0.0

    def follow(self, clients: list[Client]) -> None:
        self._replicas = {c: self._replicas.get(c) or _Replica(c) for c in clients}

    async def sample(self) -> EngineSample | None:
        """The sum of their pages, if each of them answers."""
        if time.monotonic() < self._sum_at:
            return None
        pages = await asyncio.gather(*(replica.page() for replica in self._replicas.values()))
        if len(samples := tuple(filter(None, map(parse_metrics, pages)))) == len(pages):
            return _summed(samples[0], samples)
        self._sum_at = time.monotonic() + _RETRY_SECONDS
        return None

    async def plugin(self, shown: PluginSample, declared: bool) -> PluginSample:
        """`shown`, as far as it holds for all. If `declared`, a silent replica has the plugin."""
        replicas, now = self._replicas.values(), time.monotonic()
        await asyncio.gather(*(r.check_plugin() for r in replicas if r.check_at <= now))
        for replica in replicas:
            if replica.plugin is None and not declared:
                reason = (
                    f"the replica {replica.client.url} cannot be asked whether it has it (if all "
                    "have, declare `scheduler_cls: slackwater_vllm.Scheduler` for this backend in "
                    "the contract)"
                )
                return PluginSample(active=False, reason=reason)
            if replica.plugin and replica.plugin.active is False:
                return replica.plugin
        # One that has yet to make a step has the defaults.
        told = {
            r.plugin.settings if r.plugin.active else PluginSettings() for r in replicas if r.plugin
        }
        return shown if told <= {shown.settings} else replace(shown, settings=None)


class Balancer:
    """Sums the pages of those that take turns to answer."""

    def __init__(self) -> None:
        self._pages: dict[float | None, tuple[int, float, EngineSample]] = {}
        """The latest of each replica by its start time, with its number and when it was read."""
        self._readings = 0
        self._has_several = False

    def add(self, now: float, page: EngineSample) -> EngineSample:
        """Return what is known of all that is behind the URL."""
        earlier = self._pages.get(page.started_at)
        # A new start time may be a restart. It is a replica only if an earlier one comes back.
        came_back = earlier is not None and earlier[0] < self._readings
        self._readings += 1
        self._pages[page.started_at] = self._readings, now, page
        oldest = self._readings - _MISSED_TURNS * len(self._pages)
        self._pages = {key: seen for key, seen in self._pages.items() if seen[0] > oldest}
        self._has_several = (self._has_several or came_back) and len(self._pages) > 1
        if not self._has_several:
            return page
        _, times, pages = zip(*self._pages.values(), strict=True)
        return replace(_summed(page, pages), lag_s=now - min(times))


def _summed(latest: EngineSample, pages: tuple[EngineSample, ...]) -> EngineSample:
    plugins = [page.plugin for page in pages if page.plugin]
    waiting = sum(page.waiting for page in pages)
    sums: dict[str, Any] = {name: sum(getattr(page, name) for page in pages) for name in _SUMMED}
    return replace(
        latest,
        **sums,
        waiting=waiting,
        # While any replica has room, a queue on another is the balancer's doing, and passes.
        deferred=waiting - len(pages) * min(page.queued for page in pages),
        kv_usage=max(page.kv_usage for page in pages),
        steps=latest.steps and sum(page.steps or 0 for page in pages),
        started_at=max(page.started_at or 0 for page in pages),
        by_replica=tuple(page.running + page.waiting for page in pages),
        plugin=latest.plugin
        and replace(
            latest.plugin,
            ttft=sum((plugin.ttft for plugin in plugins), Histogram()),
            tpot=sum((plugin.tpot for plugin in plugins), Histogram()),
        ),
    )
