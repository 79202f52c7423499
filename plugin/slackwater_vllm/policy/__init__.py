"""How much batch work goes into a step. It is pure: the caller passes the time in."""

from slackwater_vllm.policy.costs import NOTHING, StepLoad
from slackwater_vllm.policy.pacer import Pacer
from slackwater_vllm.policy.packing import KV_RESERVE, BatchCandidate
from slackwater_vllm.policy.prefill import Passing

__all__ = ["KV_RESERVE", "NOTHING", "BatchCandidate", "Pacer", "Passing", "StepLoad"]
