"""Start vLLM with `--scheduler-cls slackwater_vllm.Scheduler`. `docs/plugin.md` has the rest.

`policy/` decides, and does no I/O. `engine/` holds all that touches vLLM.
"""

from typing import Any

__all__ = ["Scheduler"]


class Scheduler:
    """Builds vLLM's own scheduler for this configuration, with pacing around it."""

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        # Imported late, so that the policy can be used where there is no vLLM.
        from slackwater_vllm.engine.loading import build_scheduler

        return build_scheduler(vllm_config, *args, **kwargs)
