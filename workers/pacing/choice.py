"""What a dispatcher asks. Behind it is the plugin's governor where that works, or else our own."""

from collections.abc import Iterable
from dataclasses import replace
from math import inf
from typing import Any

from app.backends.pacing import PacingStatus
from app.contract.policy import Policy
from app.experiment.blocks import Timed
from app.gateway.signals import ChatEvent
from slackwater_vllm.settings import KEY_VARIABLE, PluginSettings
from workers.governor.governor import Governor
from workers.governor.limiter import Limiter
from workers.governor.reserves import Reserves
from workers.governor.signals import EngineSample, Load
from workers.governor.work import Action, Ending, Work
from workers.pacing.plugin import PluginGovernor

# For so long the plugin may be silent, or go by another contract, before we pace from outside.
_PATIENCE_SECONDS = 10.0
# Each change starts the open requests again. So where only some replicas behind a URL have the
# plugin, it must not be taken up at every other reading.
_RETURN_SECONDS = 30.0
# An engine that was quiet so lately need not be watched again by the next dispatcher.
_HANDOVER_SECONDS = 7.0

_HOW_TO_CONFIGURE = (
    f"set {KEY_VARIABLE} to the same secret for vLLM and for the service, let `priority` and "
    "`cache_salt` through any proxy, and give the engine a single service"
)
PLUGIN_UNCONFIGURED = (
    "Slackwater's plugin has not taken the contract's bound, so work is paced from outside: "
    + _HOW_TO_CONFIGURE
)
PLUGIN_STRICTER = (
    "Slackwater's plugin keeps the bound, but by its own settings and not the contract's: "
    + _HOW_TO_CONFIGURE
)


class Pacing:
    def __init__(
        self, policy: Policy, learned: dict[str, Any] | None = None, age: float = inf
    ) -> None:
        """`learned` is from the governor before, which last looked `age` seconds ago."""
        learned = dict(learned or {})
        if age > _HANDOVER_SECONDS:
            learned.pop("quiet_s", None)
        self._outside = Governor(Limiter(policy, learned), Reserves(learned.get("slots")))
        self._inside = PluginGovernor(policy)
        self.by_plugin = False
        """When this changes, the caller has to close every request that is open."""
        self._has_plugin = False
        self._configured_at: float | None = None
        self._agreed_at: float | None = None
        self._unusable_at = -inf
        self.settings_refused = False
        """The plugin has had time to take the contract's settings, and has not."""

    @property
    def policy(self) -> Policy:
        return self._inside.policy

    def follow(self, policy: Policy) -> None:
        self._outside.limiter.policy = self._inside.policy = policy

    @property
    def settings_to_send(self) -> PluginSettings | None:
        """What the plugin has yet to be told."""
        listens = self._has_plugin and self._inside.plugin.active is not False
        return self.policy.plugin_settings if listens and not self._inside.is_configured else None

    @property
    def replicas(self) -> int:
        """How many engines with the plugin are known to be behind the URL."""
        return self._inside.replicas

    @property
    def warning(self) -> str | None:
        plugin = self._inside.plugin
        if self._has_plugin and plugin.active is False:
            return f"work is paced from outside. {plugin.shortfall}"
        if self.settings_to_send and self.settings_refused:
            return PLUGIN_STRICTER if self._inside.keeps_bound else PLUGIN_UNCONFIGURED
        return plugin.shortfall if self.by_plugin else None

    @property
    def plugin_holds(self) -> bool:
        """Whether the plugin has taken the policy's hold."""
        told = self._inside.plugin.settings
        return bool(
            self.by_plugin
            and told
            and 0 < told.hold_from <= self.policy.hold[0] < told.hold_from + told.hold_seconds
        )

    @property
    def plugin_has_stepped(self) -> bool:
        return self._inside.plugin.active is not None

    def saw_metrics(
        self, now: float, sample: EngineSample | None, asked_at: float, load: Load | None = None
    ) -> None:
        """`sample` is None if the server has no vLLM metrics. Say nothing of a failed scrape.

        Beside a `load`, which is that of a whole router, it is the page of just one replica.
        """
        plugin = sample.plugin if sample and self.policy.plugin_settings else None
        self._has_plugin = plugin is not None
        if sample and plugin:
            self._inside.saw_metrics(sample, plugin, load)
        if plugin is None or plugin.active is False:
            self.by_plugin, self._unusable_at, self._configured_at = False, now, None
            self._agreed_at = None
        else:
            if self._inside.is_configured or self._agreed_at is None:
                self._agreed_at = now
            self.settings_refused = now - self._agreed_at > _PATIENCE_SECONDS
            if self._inside.keeps_bound or self._configured_at is None:
                self._configured_at = now
            self.by_plugin = now - self._unusable_at > _RETURN_SECONDS
            self.check(now)
        if self.by_plugin:
            return
        if load or not sample:
            self._outside.read(now, asked_at, None, load)
        else:
            load = Load(sample.running + sample.waiting, sample.queued, sample.lag_s)
            self._outside.read(now, asked_at, sample, replace(load, by_replica=sample.by_replica))

    def check(self, now: float) -> None:
        """Stop relying on a plugin that has not been seen to go by the contract for too long."""
        if self._configured_at is not None and now - self._configured_at > _PATIENCE_SECONDS:
            self.by_plugin = False

    def saw_chat(self, now: float, event: ChatEvent) -> None:
        if not self.by_plugin:
            self._outside.observer.saw_chat(now, event)

    def ended(
        self, now: float, work: Work, ending: Ending, prompt: int = 0, output: int = 0
    ) -> None:
        """`prompt` and `output` are the tokens that the answer reports."""
        # Only the one that sent it knows it.
        self._inside.ended(now, work, ending)
        self._outside.ended(now, work, ending, prompt, output)

    def decide(self, now: float, waiting: Iterable[Work]) -> list[Action]:
        """`waiting` is the work that is ready and not open, in the order in which it is owed."""
        return self._current.decide(now, waiting)

    def close_all(self, now: float) -> list[Action]:
        """Close every request that may be closed."""
        return self._current.close_all(now)

    def chat_keeps_out(self, adapter: str | None) -> bool:
        """Whether chat holds all the LoRA slots that this adapter may take."""
        if adapter is None or self.by_plugin:
            return False
        return self._outside.reserves.chat_keeps_out(adapter, self._outside.open)

    def withheld(self) -> list[Work]:
        """The open requests that the engine is holding back for now."""
        return self._inside.withheld()

    @property
    def timed_outside(self) -> Timed | None:
        """The TTFT that the latest reading showed to be chat's."""
        return None if self.by_plugin else self._outside.observer.timed

    @property
    def chat_gone(self) -> bool:
        return self._inside.chat_gone if self.by_plugin else self._outside.limiter.chat_gone

    @property
    def poll_interval(self) -> float:
        return self._current.poll_interval

    @property
    def claim_size(self) -> int:
        return self._current.claim_size

    def learned(self) -> dict[str, Any]:
        learned = self._outside.limiter.learned() | {"slots": self._outside.reserves.learned_slots}
        # With the plugin, our own governor has not been looking.
        inside = {"quiet_s": 0.0, "step_costs": self._inside.plugin.costs}
        return learned | (inside if self.by_plugin else {})

    def status(self) -> PacingStatus:
        outside = self._outside.status()
        if not self.by_plugin:
            return outside
        inside = self._inside.status()
        return replace(inside, pauses=outside.pauses)

    @property
    def _current(self) -> Governor | PluginGovernor:
        return self._inside if self.by_plugin else self._outside
