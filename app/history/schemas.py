from pydantic import BaseModel, Field

from app.experiment.slowdown import Slowdown
from app.history.reasons import Kind

_PERCENTILE = "Over the chats that were timed. Null if there were none."
_USED = "How long a full engine would have taken for these answers. It is an estimate."


class ChatImpact(BaseModel):
    seconds: float = Field(description="For how long chat was running.")
    ttft_seconds: float | None = Field(description="The mean time to first token.")
    tpot_seconds: float | None = Field(description="The mean time per output token.")
    ttft_p50_seconds: float | None = Field(None, description=_PERCENTILE)
    ttft_p95_seconds: float | None = Field(None, description=_PERCENTILE)
    tpot_p50_seconds: float | None = Field(None, description=_PERCENTILE)
    tpot_p95_seconds: float | None = Field(None, description=_PERCENTILE)


class ReasonTime(BaseModel):
    code: str
    kind: Kind
    message: str
    seconds: float


class Impact(BaseModel):
    backend: str | None = Field(description="Null for all together.")
    watched_seconds: float
    batch_seconds: float = Field(description="For how long the engine had batch work.")
    spare_hours: float = Field(description="For how long the engine was seen to have no chat.")
    used_hours: float | None = Field(default=None, description=_USED)
    answers: int
    input_tokens: int = Field(description="Of the answers.")
    output_tokens: int = Field(description="Of the answers.")
    pauses: int
    chat: ChatImpact
    chat_with_batch: ChatImpact
    chat_without_batch: ChatImpact
    slowdown: Slowdown | None = Field(
        default=None, description="By control windows. Null for the total."
    )
    reasons: list[ReasonTime] = Field(description="Why no more was sent, the longest first.")


class FlexUsage(BaseModel):
    queue_class: str
    answers: int
    failed: int
    refused: int = Field(description="They found no room, or waited for too long.")
    withdrawn: int = Field(description="Their callers left.")
    input_tokens: int
    output_tokens: int
    wait_seconds: float | None = Field(description="The mean, of the answered requests.")
    waits_over_10s: int


class TenantUsage(BaseModel):
    tenant: str
    answers: int
    failed: int = Field(description="Without the requests that a cancel or a window cut off.")
    input_tokens: int
    output_tokens: int
    used_hours: float | None = Field(default=None, description=_USED)


class ImpactReport(BaseModel):
    start: int = Field(description="Rounded down to the resolution of history of that age.")
    end: int
    total: Impact
    backends: list[Impact]
    flex: list[FlexUsage] = Field([], description="By class. The backends' figures include these.")
    tenants: list[TenantUsage] = Field([], description="Batches and flex requests together.")
