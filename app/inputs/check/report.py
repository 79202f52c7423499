from typing import Literal

from pydantic import BaseModel, Field

from app.forecast.schemas import Forecast
from app.http.shapes import Name
from slackwater._shared.reading.problems import InputProblem

LISTED = 10_000


class CheckRequest(BaseModel):
    input_file_id: Name
    endpoint: Name | None = Field(None, description="By default that of the first request.")
    deadline: Name | None = Field(None, description="RFC 3339. By default the window's end.")
    completion_window: Name = "24h"
    queue_class: Name | None = None


class Tokens(BaseModel):
    input: int
    max_output: int | None = Field(description="Null if some request sets no limit.")
    exact: bool = Field(description="Whether a backend counted every prompt.")


class CheckReport(BaseModel):
    object: Literal["check"] = "check"
    ok: bool = Field(description="Whether a batch of this file would pass validation.")
    endpoint: str | None
    requests: int
    models: dict[str, int] = Field(description="The number of requests for each model.")
    problems: list[InputProblem] = Field(
        description=f"The first {LISTED:,} faults that fail the batch."
    )
    problem_count: int
    warnings: list[InputProblem] = Field(
        description=f"The first {LISTED:,} requests that fail alone."
    )
    warning_count: int
    tokens: Tokens | None = None
    forecast: Forecast | None = Field(default=None, description="If it were submitted now.")
    estimated_seconds: float | None = Field(
        default=None, description="Until it is expected to end."
    )
    remedies: list[str] = Field(default=[], description="What would meet a deadline in doubt.")
    notes: list[str] = []
