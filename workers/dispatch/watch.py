"""Watch one backend: whether it is up, what it serves, its metrics, and the gateway's chats."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from math import inf

from app.backends.models import Backend
from app.backends.repository import api_key
from app.gateway.events import subscribe
from workers.dispatch.timing import Timing, wait_for
from workers.dispatch.trouble import DOWN, Trouble, outage_from
from workers.engines.vllm.client import Client
from workers.engines.vllm.failures import Failure
from workers.engines.vllm.plugin import send_settings
from workers.governor import Pacing
from workers.governor.signals import EngineSample

log = logging.getLogger(__name__)


class Watch:
    def __init__(
        self,
        backend: Backend,
        client: Client,
        governor: Pacing,
        timing: Timing,
        on_news: Callable[[], None],
    ) -> None:
        self.models = backend.models
        self.checked = False
        self.checked_at = -inf
        """When the last check that has ended began."""
        self.crashed_at = -inf
        """When it was last found to have gone down, or to have been restarted."""
        self.restarted_at = -inf
        """The same for restarts alone that no check saw, as in a rollout behind a proxy."""
        self.outage: Trouble | None = None
        """Why the last check failed."""
        self.outages = 0
        """How often it has come back, perhaps with other flags or other weights."""
        self.sample: EngineSample | None = None
        self.moved_at = time.monotonic()
        """When the metrics last showed the engine doing anything."""

        self._backend, self._client, self._governor = backend, client, governor
        self._timing, self._on_news = timing, on_news
        self._check_now = asyncio.Event()
        self._tell_now = asyncio.Event()
        self._doubts = self._doubts_cleared = 0
        self._started_at: float | None = None

    @property
    def usable(self) -> bool:
        return self.checked and not self.outage and self._doubts == self._doubts_cleared

    @property
    def api_key(self) -> str | None:
        return self._client.api_key

    def adapter(self, model: str) -> str | None:
        """The model's name, if it is a LoRA adapter."""
        return model if (self.models or {}).get(model, {}).get("parent") else None

    def doubt(self) -> None:
        """Send nothing until it has been checked, or a dead engine would make suspects of all."""
        self._doubts += 1
        self._check_now.set()

    async def run(self, redis_url: str | None, least_interval: float = 0.0) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_checking())
            tasks.create_task(self._keep_scraping(least_interval))
            tasks.create_task(self._keep_plugin_told())
            if redis_url:
                tasks.create_task(self._listen(redis_url))

    async def _keep_checking(self) -> None:
        timing = self._timing
        while True:
            doubts, began_at = self._doubts, time.monotonic()
            await self._check()
            self.checked_at = began_at
            self._doubts_cleared, self.checked = doubts, True
            self._on_news()
            if self.outage:
                await asyncio.sleep(timing.recheck)
            else:
                await wait_for(self._check_now, timing.check)

    async def _check(self) -> None:
        self._client.api_key = await asyncio.to_thread(api_key, self._backend)
        try:
            models = await self._client.models()
            await self._client.check_health()
        except Failure as failure:
            trouble = outage_from(failure, self.api_key)
            if self.outage is None or self.outage.code != trouble.code:
                cause = "" if failure.status else f": {failure.message}"
                log.warning("%s: %s%s", self._backend.name, trouble.message, cause)
                if trouble.code == DOWN.code:
                    self.crashed_at = time.monotonic()
            self.outage = trouble
            return
        if self.outage:
            log.info("%s is back", self._backend.name)
            self.outages += 1
            self._started_at = None
            self._client.refuses_priority = False
        self.models, self.outage = models, None

    async def _keep_scraping(self, least_interval: float) -> None:
        while True:
            asked_at = time.monotonic()
            try:
                sample = await self._client.metrics()
            except Failure:
                self._check_now.set()
                await asyncio.sleep(max(self._timing.recheck / 4, least_interval))
                continue
            now = time.monotonic()
            if _activity(sample) != _activity(self.sample):
                self.moved_at = now
            self.sample = sample
            self._notice_restart(now, sample.started_at if sample else None)
            self._governor.saw_metrics(now, sample, asked_at)
            if self._governor.settings_to_send:
                self._tell_now.set()
            self._on_news()
            await asyncio.sleep(max(self._governor.poll_interval, least_interval))

    async def _keep_plugin_told(self) -> None:
        while True:
            await self._tell_now.wait()
            bases = [name for name, card in (self.models or {}).items() if not card.get("parent")]
            if bases and self.sample and (settings := self._governor.settings_to_send):
                await send_settings(self._client, bases[0], settings, self.sample.ranks)
                if self._governor.warning:
                    await asyncio.sleep(self._timing.check)
            self._tell_now.clear()

    def _notice_restart(self, now: float, started_at: float | None) -> None:
        """Only a later start than any before counts: behind a balancer, pages alternate."""
        if started_at is not None and started_at > (self._started_at or -inf):
            if self._started_at is not None and not self.outage:
                self.crashed_at = self.restarted_at = now
                self.outages += 1
            self._started_at = started_at

    async def _listen(self, redis_url: str) -> None:
        async with aclosing(subscribe(redis_url, self._backend.name)) as events:
            async for event in events:
                self._governor.saw_chat(time.monotonic(), event)
                self._on_news()


def _activity(sample: EngineSample | None) -> tuple[float, ...]:
    if sample is None:
        return ()
    # In a long prefill only the KV cache moves, and while the plugin holds all work, only it does.
    schedules = sample.plugin.schedules if sample.plugin else 0.0
    return sample.generated_tokens, sample.prompt_tokens, sample.kv_usage, schedules
