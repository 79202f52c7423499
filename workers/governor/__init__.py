"""The governor decides what batch work may be sent, and what must pause. It does no I/O.

1. `cost_estimator` learns from `/metrics` what a step costs the engine.
2. `chat_detector` finds chat in the same metrics, by subtracting our own requests.
3. `budget` turns the contract's bound into the seconds that we may add to a step.
4. `admission` spends them on new requests and on slices of prompts, and leaves the `reserves`.
5. `preemption` chooses the requests to pause when ours cost more than the budget.
6. Between chats, `turns` keeps prefill and decode apart, so that an arrival waits less.

`observer` feeds the first two, `governor` calls the others, and `tuning` holds their constants.
A router or another engine is paced by `request_limit`, from `load_counter` and `timing_limiter`.
An engine with the plugin is paced by `plugin`.
"""

from workers.governor.governor import Governor
from workers.governor.pacing import Pacing

__all__ = ["Governor", "Pacing"]
