"""What a governor reports about its backend."""

from dataclasses import dataclass
from enum import StrEnum


class Reason(StrEnum):
    """Why no more is being sent."""

    NO_WORK = "no_work"
    SUPPLYING = "supplying"
    GROWING = "growing"
    ENGINE_FULL = "engine_full"
    KV_RESERVE = "kv_reserve"
    CHAT_PREFIXES = "chat_prefixes"
    ADAPTER_RESERVE = "adapter_reserve"
    PACING = "pacing"
    LONG_PROMPT = "long_prompt"
    RESTARTED = "restarted"
    CONTROL_WINDOW = "control_window"
    CHAT_POSSIBLE = "chat_possible"
    CHAT_UNSEEN = "chat_unseen"
    STATED_LIMIT = "stated_limit"
    PRIORITY_DROPPED = "priority_dropped"
    CHAT_ACTIVE = "chat_active"
    CHAT_SLOW = "chat_slow"
    CHAT_OVER_BOUND = "chat_over_bound"
    OVERLOADED = "overloaded"
    STALE_METRICS = "stale_metrics"


EXPLANATIONS = {
    Reason.NO_WORK: "every request that may start now has been sent",
    Reason.SUPPLYING: "the engine has room, and requests are being read and saved at full speed",
    Reason.GROWING: "taking more of the engine, step by step",
    Reason.ENGINE_FULL: "the engine is full, but for the room kept for chat",
    Reason.KV_RESERVE: "the rest of the KV cache is kept free for chat",
    Reason.CHAT_PREFIXES: "filling the KV cache slowly, so that chat's prefixes stay cached",
    Reason.ADAPTER_RESERVE: "the last LoRA slot is kept free for chat",
    Reason.PACING: "keeping the engine's steps short enough that a chat would not wait",
    Reason.LONG_PROMPT: "sending long prompts rarely, since each one holds up chat",
    Reason.RESTARTED: "running few at once of the requests that will not be closed again for chat",
    Reason.CONTROL_WINDOW: "stopping for a moment, to measure chat without batch work",
    Reason.CHAT_POSSIBLE: "holding back until it is clear whether the engine has chat",
    Reason.CHAT_UNSEEN: "keeping few requests open, because chat cannot be seen on this backend",
    Reason.STATED_LIMIT: "as many requests are open as the contract states for this backend",
    Reason.PRIORITY_DROPPED: "sending one at a time, since the router drops embeddings' priority",
    Reason.CHAT_ACTIVE: "giving way to chat",
    Reason.CHAT_SLOW: "backing off, because chat has slowed",
    Reason.CHAT_OVER_BOUND: "sending nothing, because chat alone breaks the latency bound",
    Reason.OVERLOADED: "backing off, because the backend answered 429 or 503",
    Reason.STALE_METRICS: "holding back, because the backend's /metrics stopped answering",
}


BECAUSE_OF_CHAT = (Reason.CHAT_ACTIVE, Reason.CHAT_SLOW, Reason.CHAT_OVER_BOUND)


class Sight(StrEnum):
    """How much the governor can see."""

    PLUGIN = "plugin"
    GATEWAY = "gateway"
    METRICS = "metrics"
    LOAD = "load"
    REPLICAS = "replicas"
    TIMINGS = "timings"


SIGHT_WARNINGS = {
    Sight.REPLICAS: (
        "this URL hides several replicas, and shows only some of them: Slackwater sees only its "
        "own timings and sends less. Give each replica's address as a backend of its own, install "
        "the plugin on them, or state `open_requests` for it in the contract"
    ),
    Sight.TIMINGS: (
        "the backend shows no load in its /metrics: Slackwater sees only its own timings and 429 "
        "or 503 replies, and sends less. `slackwater doctor` says what to do"
    ),
}


@dataclass(frozen=True, slots=True)
class PacingStatus:
    reason: Reason
    sight: Sight
    open_sequences: int
    limit: int
    chat_sequences: int
    pauses: int
    """How many requests have been closed, to start again later."""
    allowance: float = 1.0
