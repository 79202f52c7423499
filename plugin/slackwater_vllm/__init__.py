"""Start vLLM with `--scheduler-cls slackwater_vllm.Scheduler`. `docs/plugin.md` has the rest.

`policy/` decides, and does no I/O. `engine/` holds all that touches vLLM.
"""

from typing import Any

from slackwater_vllm.engine.loading import build_scheduler

__all__ = ["Scheduler"]


class Scheduler:
    """Builds vLLM's own scheduler for this configuration, with pacing around it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return build_scheduler(*args, **kwargs)
