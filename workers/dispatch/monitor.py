"""Follow one backend: whether it is up, what it serves, its metrics, and the gateway's chats."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from math import inf

from app.backends.models import Backend
from app.backends.repository import api_key
from app.backends.tls import tls_context
from app.contract.document import Contract
from app.contract.live import live_contract
from app.experiment.store import blocks_of
from app.gateway.events import subscribe
from app.infra import db
from app.infra.services import Services
from slackwater_vllm.settings import operator_key
from workers.dispatch.clock import Clock
from workers.dispatch.timing import Timing
from workers.dispatch.wait_reasons import DOWN, WaitReason, quoting
from workers.engines.load import LoadReader
from workers.engines.vllm.client import Client
from workers.engines.vllm.control import send_settings
from workers.engines.vllm.failures import Failure
from workers.experiment import Switchback
from workers.experiment.allowance import KEPT_BLOCKS
from workers.governor.signals import EngineSample

log = logging.getLogger(__name__)

_RECONFIGURE_SECONDS = 30.0


@asynccontextmanager
async def monitoring(
    services: Services, backend: Backend, timing: Timing, clock: Clock
) -> AsyncIterator["Monitor"]:
    governor = await asyncio.to_thread(_resumed_governor, services, backend, clock)
    key = await asyncio.to_thread(api_key, backend)
    async with Client(backend.url, key, tls_context(backend)) as client:
        yield Monitor(backend, client, governor, live_contract(services).cached, timing, clock)


def _resumed_governor(services: Services, backend: Backend, clock: Clock) -> Switchback:
    """It goes on from what the backend's last governor had learned."""
    contract, name = live_contract(services).cached, backend.name
    with services.db.read() as session:
        age_s = db.now(session) - (backend.status_at or -inf)
        since = (backend.learned or {}).get("allowance_since", 0.0)
        blocks = blocks_of(session, name, since, most=KEPT_BLOCKS)
    return Switchback(
        contract.governor_policy(name, contract.engine(name, backend.models), at=time.time()),
        backend.learned,
        age_s,
        blocks=blocks,
        unix_offset=time.time() - clock.now(),
        signs_settings=bool(operator_key()),
    )


@dataclass(eq=False)
class Monitor:
    backend: Backend
    client: Client
    governor: Switchback
    contract: Contract
    timing: Timing
    clock: Clock

    def __post_init__(self) -> None:
        self.models = self.backend.models
        self.engine = self.contract.engine(self.backend.name, self.models)
        self.reader = LoadReader(self.client)
        self.sample: EngineSample | None = None  # This is None unless it is of the whole backend.
        self._ranks = 1
        self.outage: WaitReason | None = None  # This says why the last check failed.
        self.checked = self.hung = False
        self.checked_at = -inf  # The last completed check began at this time.
        self.crashed_at = -inf  # It was last found to be down, or restarted, at this time.
        self.moved_at = self.clock.now()  # The metrics last showed any activity at this time.
        self._check_now, self._configure_now = asyncio.Event(), asyncio.Event()
        self._listed = asyncio.Event()
        if self.models is not None:
            self._listed.set()
        self._checks_required = self._checks_done = self._hangs = 0
        self._started_at: float | None = None

    @property
    def usable(self) -> bool:
        return self.checked and not self.outage and self._checks_required == self._checks_done

    def follow(self, contract: Contract) -> None:
        self.contract, name = contract, self.backend.name
        self.engine = contract.engine(name, self.models)
        self.client.is_vllm = self.engine.takes_priority
        self.governor.follow(contract.governor_policy(name, self.engine, at=time.time()))

    def priority(self, number: int) -> int | None:
        return number if self.engine.may_be_vllm else None

    def adapter(self, model: str) -> str | None:
        """Return the model's name if it is a LoRA adapter."""
        return model if (self.models or {}).get(model, {}).get("parent") else None

    def require_check(self) -> None:
        """Send nothing until the next check, or a dead engine would make every request suspect."""
        self._checks_required += 1
        self._check_now.set()

    @property
    def hang_timeout_s(self) -> float:
        # It doubles with each hang, in case the engine is only very slow.
        first_s = self.timing.hang_s if self.sample else self.timing.hang_without_metrics_s
        return first_s * 2.0 ** min(self._hangs, 4)

    def note_hang(self) -> None:
        log.warning("%s takes requests and does not answer them", self.backend.name)
        self.hung, self._hangs = True, self._hangs + 1

    def clear_hang(self, reset_timeout: bool = True) -> None:
        self.hung = False
        if reset_timeout and self.sample:
            self._hangs = 0

    async def run(
        self, redis_url: str | None, on_news: Callable[[], None], min_scrape_interval_s: float = 0.0
    ) -> None:
        self._on_news = on_news
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_checking())
            tasks.create_task(self._keep_scraping(min_scrape_interval_s))
            tasks.create_task(self._keep_plugin_configured())
            if redis_url:
                tasks.create_task(self._follow_gateway(redis_url))

    async def _keep_checking(self) -> None:
        while True:
            required, began_at = self._checks_required, self.clock.now()
            await self._check()
            self.checked, self.checked_at, self._checks_done = True, began_at, required
            self._on_news()
            if self.outage:
                await self.clock.sleep(self.timing.outage_check_interval_s)
            else:
                await self.clock.wait(self._check_now, self.timing.check_interval_s)

    async def _check(self) -> None:
        self.client.api_key = await asyncio.to_thread(api_key, self.backend)
        try:
            models = await self.client.models()
            await self.client.check_health()
        except Failure as failure:
            outage = quoting(DOWN, failure, self.client.api_key)
            if self.outage is None or self.outage.code != outage.code:
                cause = "" if failure.status else f": {failure.message}"
                log.warning("%s: %s%s", self.backend.name, outage.message, cause)
                if outage.code == DOWN.code:
                    self.crashed_at = self.clock.now()
            self.outage = outage
            return
        if self.outage:
            log.info("%s is back", self.backend.name)
            self._started_at = None
            self.reader = LoadReader(self.client)
        self.models, self.outage = models, None
        self.follow(self.contract)
        self._listed.set()

    async def _keep_scraping(self, min_interval_s: float) -> None:
        # Until it has listed its models, there is no telling which engine it is.
        await self._listed.wait()
        while True:
            asked_at = self.clock.now()
            declared = self.contract.declaration(self.backend.name).scheduler_cls
            try:
                sample, load = await self.reader.read(self.engine, declared is not None)
            except Failure:
                self._check_now.set()
                await self.clock.sleep(max(self.timing.outage_check_interval_s / 4, min_interval_s))
                continue
            now = self.clock.now()
            if _activity(sample) != _activity(self.sample):
                self.moved_at = now
            self.sample = None if load else sample
            self._ranks = sample.ranks // max(1, len(sample.by_replica)) if sample else 1
            self._notice_restart(now, self.sample.started_at if self.sample else None)
            self.governor.saw_metrics(now, sample, asked_at, load)
            if self.governor.settings_to_send:
                self._configure_now.set()
            self._on_news()
            await self.clock.sleep(max(self.governor.poll_interval, min_interval_s))

    async def _keep_plugin_configured(self) -> None:
        while True:
            await self.clock.wait(self._configure_now, _RECONFIGURE_SECONDS)
            governor, replicas = self.governor, self.governor.replicas
            # A router shows only some of its replicas, so the others are told again and again.
            unseen = (
                governor.policy.plugin_settings if governor.by_plugin and replicas > 1 else None
            )
            bases = [name for name, card in (self.models or {}).items() if not card.get("parent")]
            is_of_use = operator_key() or not governor.plugin_has_stepped
            if bases and is_of_use and (settings := governor.settings_to_send or unseen):
                await send_settings(self.client, bases[0], settings, self._ranks, replicas)
                if governor.settings_refused:
                    await self.clock.sleep(self.timing.check_interval_s)
            self._configure_now.clear()

    def _notice_restart(self, now: float, started_at: float | None) -> None:
        """Only the latest start so far counts, since replicas behind a balancer answer in turn."""
        if started_at is not None and started_at > (self._started_at or -inf):
            if self._started_at is not None and not self.outage:
                self.crashed_at = now
            self._started_at = started_at

    async def _follow_gateway(self, redis_url: str) -> None:
        async with aclosing(subscribe(redis_url, self.backend.name)) as events:
            async for event in events:
                self.governor.saw_chat(self.clock.now(), event)
                self._on_news()


def _activity(sample: EngineSample | None) -> tuple[float, ...]:
    if sample is None:
        return ()
    # A long prefill moves only the KV cache, and a plugin that withholds all work only its count.
    schedules = sample.plugin.schedules if sample.plugin else 0.0
    return sample.generated_tokens, sample.prompt_tokens, sample.kv_usage, schedules
