"""A validation report: what was measured under a contract, and whether that passes its bounds."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from app.contract.document import Contract

Measure = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Figures(BaseModel):
    """One run of the contract's workload."""

    model_config = ConfigDict(extra="forbid")

    ttft_p50_ratio: Measure
    ttft_p95_ratio: Measure
    tpot_p50_ratio: Measure
    tpot_p95_ratio: Measure
    ttft_p95_seconds: Measure
    tpot_p95_seconds: Measure
    harvest: Measure


class Check(BaseModel):
    name: str
    relation: Literal["at most", "at least"]
    bound: float
    candidate: float
    live: float
    passed: bool


class Report(BaseModel):
    engine: str = Field(description="What it ran on. A simulated engine is named as such.")
    created_at: int
    author: str
    live_version: int = Field(description="The version that ran beside the candidate.")
    checks: list[Check]
    passed: bool


def judge(contract: Contract, candidate: Figures, live: Figures) -> list[Check]:
    slowdown = contract.evidence.max_slowdown
    bounds = [
        ("TTFT p50, times chat alone", "ttft_p50_ratio", slowdown),
        ("TTFT p95, times chat alone", "ttft_p95_ratio", slowdown),
        ("TPOT p50, times chat alone", "tpot_p50_ratio", slowdown),
        ("TPOT p95, times chat alone", "tpot_p95_ratio", slowdown),
        ("TTFT p95, seconds", "ttft_p95_seconds", contract.bound.ttft_seconds),
        ("TPOT p95, seconds", "tpot_p95_seconds", contract.bound.tpot_seconds),
        ("Harvest, share of batch alone", "harvest", contract.evidence.min_harvest),
    ]
    return [
        Check(
            name=name,
            relation="at least" if field == "harvest" else "at most",
            bound=bound,
            candidate=(found := getattr(candidate, field)),
            live=getattr(live, field),
            passed=found >= bound if field == "harvest" else found <= bound,
        )
        for name, field, bound in bounds
        if bound is not None
    ]
