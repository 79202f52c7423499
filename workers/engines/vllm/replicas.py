"""Ask the replicas behind a router themselves, since the router shows the page of only one."""

import asyncio
import time
from dataclasses import replace

from slackwater_vllm.settings import Settings
from workers.engines.vllm.balancer import summed
from workers.engines.vllm.client import Client
from workers.engines.vllm.failures import Failure
from workers.engines.vllm.metrics import SHORT_PAGE, WHOLE_PAGE, parse_metrics
from workers.engines.vllm.plugin_metrics import parse_plugin
from workers.governor.signals import EngineSample, PluginSample

# The router's own count is not read meanwhile, so one that has never answered is seldom tried.
_ANSWER_SECONDS, _RECHECK_SECONDS, _RETRY_SECONDS = 1.0, 2.0, 60.0


class Replicas:
    def __init__(self) -> None:
        self._plugins: dict[str, PluginSample] = {}
        """The last that each replica has said. It has no entry until it has answered."""
        self._due_at: dict[str, float] = {}
        self._sum_due_at = 0.0

    async def sample(self, router: Client, urls: list[str]) -> EngineSample | None:
        """The sum of their pages, if each of them answers."""
        if time.monotonic() < self._sum_due_at:
            return None
        try:
            found = await asyncio.gather(*map(_sample_of, router.replicas(urls)))
        except (Failure, TimeoutError, ValueError):
            found = []
        if len(pages := tuple(filter(None, found))) == len(urls):
            return summed(pages[0], pages)
        self._sum_due_at = time.monotonic() + _RETRY_SECONDS
        return None

    async def plugin(self, urls: list[str], shown: PluginSample, declared: bool) -> PluginSample:
        """`shown`, as far as it holds for all. If `declared`, a silent replica has the plugin."""
        self._plugins = {url: self._plugins[url] for url in urls if url in self._plugins}
        self._due_at = {url: self._due_at.get(url, 0.0) for url in urls}
        await asyncio.gather(*(self._read(u) for u in urls if self._due_at[u] <= time.monotonic()))
        for url in urls:
            plugin = self._plugins.get(url)
            if plugin is None and not declared:
                reason = (
                    f"the replica {url} cannot be asked whether it has it (if all have, declare "
                    "`scheduler_cls: slackwater_vllm.Scheduler` for this backend in the contract)"
                )
                return PluginSample(active=False, reason=reason)
            if plugin and plugin.active is False:
                return plugin
        # One that has yet to make a step has the defaults.
        told = {
            plugin.settings if plugin.active else Settings() for plugin in self._plugins.values()
        }
        return shown if told <= {shown.settings} else replace(shown, settings=None)

    async def _read(self, url: str) -> None:
        try:
            # The backend's key is for the router, and /metrics needs none.
            async with asyncio.timeout(_ANSWER_SECONDS), Client(url) as client:
                page = await client.page(WHOLE_PAGE)
        except (Failure, TimeoutError, ValueError):
            page = ""
        if page:
            absent = PluginSample(active=False, reason=f"the replica {url} does not have it")
            self._plugins[url] = parse_plugin(page) or absent
        wait = _RECHECK_SECONDS if url in self._plugins else _RETRY_SECONDS
        self._due_at[url] = time.monotonic() + wait


async def _sample_of(replica: Client) -> EngineSample | None:
    async with asyncio.timeout(_ANSWER_SECONDS):
        short = parse_metrics(await replica.page(SHORT_PAGE, absent_on_error=True))
        return short or parse_metrics(await replica.page(WHOLE_PAGE))
