"""How much batch work goes into a step. It is pure: the caller passes the time in."""

from slackwater_vllm.policy.costs import NOTHING, Load
from slackwater_vllm.policy.pacer import Pacer
from slackwater_vllm.policy.packing import Candidate

__all__ = ["NOTHING", "Candidate", "Load", "Pacer"]
