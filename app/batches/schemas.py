"""What the batch routes take and return."""

import json
from operator import not_
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from app.files.schemas import ExpiresAfter
from app.forecast.schemas import Forecast
from app.http.shapes import Name, UnixSeconds
from app.ledger.lifecycle import BatchStatus
from slackwater._shared.reading.problems import InputProblem
from slackwater._shared.results.validity import LONGEST_MESSAGE


def _as_text(value: Any) -> str:
    """Some clients send numbers and the like, while all expect strings back."""
    return value if isinstance(value, str) else json.dumps(value)


_Key = Annotated[str, StringConstraints(max_length=64)]
_Value = Annotated[str, StringConstraints(max_length=512), BeforeValidator(_as_text)]
_Window = Annotated[Name, Field(description="Up to 30 days.", examples=["24h", "7d", "1h30m"])]


class _Ours(BaseModel):
    model_config = ConfigDict(extra="forbid")


def _optional(description: str, default: Any = None) -> Any:
    """Unless it is set it is left out of a request's fingerprint, as it was before it existed."""
    return Field(default=default, description=description, exclude_if=not_)


class _Named(_Ours):
    name: Name | None = Field(
        default=None, description="Unique in the tenant. Finds the batch again."
    )
    replaces: Name | None = _optional("The batch that has the name now. It must have ended.")


class CreateOptions(_Named):
    reuse_from: Name | None = _optional("A batch whose answers are kept for equal requests.")
    group_prefixes: bool = _optional("Run requests that begin alike one after another.", False)
    validate_answers: bool = _optional("Count an answer that breaks its schema as failed.", False)


class CreateBatch(BaseModel):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input_file_id": "file-...", "completion_window": "24h"}]}
    )

    input_file_id: Name
    endpoint: Name | None = Field(default=None, description="If absent, that of the first request.")
    completion_window: _Window = "24h"
    metadata: Annotated[dict[_Key, _Value], Field(max_length=16)] | None = Field(
        default=None, description="`queue_class` chooses the class. `deadline` is in RFC 3339."
    )
    output_expires_after: ExpiresAfter | None = None
    slackwater: CreateOptions | None = None


class ExtendBatch(_Ours):
    completion_window: _Window


class ChangeBatch(_Ours):
    """What is left out stays as it is."""

    deadline: Name | None = Field(None, description="RFC 3339, or null for the end of the window.")
    completion_window: _Window | None = None
    queue_class: Name | None = None


class RetryBatch(_Named):
    truncated: bool = Field(
        default=False, description="Also repeat answers that hit their token limit."
    )
    max_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = _optional(
        "Raises each request's token limit to this. It implies `truncated`."
    )
    completion_window: _Window | None = None


class Rejections(_Ours):
    json_schema: dict[str, Any] | None = Field(
        default=None, description="If given, it must be the schema of the batch's first request."
    )
    reasons: dict[
        Annotated[int, Field(ge=0, lt=2**31)], Annotated[str, Field(max_length=LONGEST_MESSAGE)]
    ] = Field(default={}, max_length=1000, description="By each result's `slackwater.index`.")


class Waiting(BaseModel):
    code: str
    message: str


class ErrorGroup(BaseModel):
    code: str
    message: str
    count: int
    custom_id: str = Field(description="One request that failed in this way.")


class Progress(BaseModel):
    """How a batch is doing. None of it quotes a request or a result, so an operator may see it."""

    name: str | None
    queue_class: str
    paused: bool
    paused_by: list[Literal["owner", "operator"]]
    models: list[str]
    requests_per_second: float | None = Field(description="Over about the last minute.")
    deadline: UnixSeconds = Field(
        description="When the results are needed. By default, `expires_at`."
    )
    forecast: Forecast | None = Field(description="Null unless it runs and its pace can be told.")
    eta_seconds: float | None = Field(description="The time until `forecast.expected_at`.")
    waiting: Waiting | None = Field(description="Why it is not going faster.")
    truncated: int = Field(description="Answers that hit their token limit.")
    empty: int = Field(description="Answers with neither text nor a tool call.")
    reused: int = Field(description="Answers that were taken from `reuse_from`.")
    invalid: int = Field(description="The failed requests whose answer was refused.")
    not_run: int = Field(description="The failed requests that a cancel or the window cut off.")


class Additions(Progress):
    """All that Slackwater adds to OpenAI's Batch."""

    warnings: list[str]
    common_errors: list[ErrorGroup]
    validation_errors: int = Field(description="The total. `errors` lists the first 100.")
    retry_of: str | None
    retry_max_tokens: int | None = Field(description="The limit to which this retry raised them.")
    retried_by: str | None = Field(description="Its latest retry.")
    reuse_from: str | None
    group_prefixes: bool
    validate_answers: bool
    admission: dict[str, Any] | None = Field(description="What a full class did with it.")
    contract_versions: list[int]


class BatchErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[InputProblem]


class RequestCounts(BaseModel):
    total: int
    completed: int
    failed: int


class InputTokensDetails(BaseModel):
    cached_tokens: int


class OutputTokensDetails(BaseModel):
    reasoning_tokens: int


class Usage(BaseModel):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens_details: OutputTokensDetails


class _BatchFigures(BaseModel):
    id: str
    endpoint: str
    status: BatchStatus
    created_at: UnixSeconds
    expires_at: UnixSeconds
    completed_at: UnixSeconds | None
    failed_at: UnixSeconds | None
    expired_at: UnixSeconds | None
    cancelled_at: UnixSeconds | None
    request_counts: RequestCounts
    usage: Usage


class BatchObject(_BatchFigures):
    object: Literal["batch"] = "batch"
    model: str | None = Field(description="Null if it mixes models, or has not been read yet.")
    input_file_id: str
    completion_window: str
    errors: BatchErrors | None
    output_file_id: str | None
    error_file_id: str | None
    in_progress_at: UnixSeconds | None
    finalizing_at: UnixSeconds | None
    cancelling_at: UnixSeconds | None
    metadata: dict[str, str] | None
    slackwater: Additions


class TenantBatch(_BatchFigures):
    """What an operator sees of any tenant's batch."""

    tenant: str
    slackwater: Progress


class Changes(BaseModel):
    object: Literal["list"] = "list"
    data: list[str] = Field(description="Empty if its route, models and weights are the same.")


class BatchDeleted(BaseModel):
    id: str
    object: Literal["batch"] = "batch"
    deleted: Literal[True] = True


class ResultPage(BaseModel):
    object: Literal["list"] = "list"
    data: list[dict[str, Any]] = Field(description="Lines as in the output and error files.")
    prompts: list[str | None] | None = Field(description="If asked for, that of each line.")
    next_cursor: int
    has_more: bool = Field(description="More is ready now.")
    done: bool = Field(description="The batch has ended, and there is nothing after this page.")
    status: BatchStatus


class AccusedRequest(BaseModel):
    index: int = Field(description="Its place among the batch's requests, from 0.")
    custom_id: str
    backend: str | None = Field(description="Null if it has been removed.")
    crashes: int


class BatchSuspects(BaseModel):
    batch_id: str
    tenant: str
    held: bool
    suspects: int = Field(description="Unfinished requests that were open at a crash or a hang.")
    backends: list[str] = Field(description="Where they are retried.")
    accused: list[AccusedRequest] = Field(description="Those open at the crash that held it.")


class SuspectList(BaseModel):
    object: Literal["list"] = "list"
    data: list[BatchSuspects]
