"""What the gateway tells a dispatcher about each chat. Times are seconds."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ChatArrived:
    """The gateway is forwarding an interactive request."""

    id: str
    prompt_tokens: int
    """An estimate from the size of the body."""


@dataclass(frozen=True, slots=True)
class ChatAnswered:
    """Its first token has come back."""

    id: str
    ttft: float


@dataclass(frozen=True, slots=True)
class ChatEnded:
    id: str
    tokens: int
    tpot: float | None


ChatEvent = ChatArrived | ChatAnswered | ChatEnded
