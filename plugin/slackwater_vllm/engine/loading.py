"""Build the scheduler that vLLM would have built, and put pacing in front of it if that is safe."""

import logging
from typing import Any

from slackwater_vllm.engine import needs

# Under vLLM's name, so that its handlers print it.
log = logging.getLogger("vllm.slackwater")


def build_scheduler(*args: Any, **kwargs: Any) -> Any:
    config = next(arg for arg in (*args, *kwargs.values()) if hasattr(arg, "scheduler_config"))
    scheduler = needs.stock_class(config)(*args, **kwargs)
    off = "Slackwater's plugin is off, and vLLM %s has its stock scheduler, because %s."
    try:
        if obstacle := needs.obstacle(config):
            log.warning(off, needs.release(), obstacle)
        else:
            # This imports vLLM's internals, which are now known to be there.
            from slackwater_vllm.engine.scheduler import start_pacing

            start_pacing(scheduler, config)
    except Exception as error:
        log.exception(off, needs.release(), f"it failed to start with {error!r}")
    return scheduler
