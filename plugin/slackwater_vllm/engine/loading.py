"""Choose the stock scheduler that vLLM would have chosen, and wrap it if that is safe."""

import logging
import os
import re
from copy import copy
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

import vllm

from slackwater_vllm.engine.scheduler import Pacing

# Under vLLM's name, so that its handlers print it.
log = logging.getLogger("vllm.slackwater")

OLDEST, NEWEST = (0, 16), (0, 32)


def build_scheduler(vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    stock = _stock_class(vllm_config)
    scheduler = type("Scheduler", (Pacing, stock), {})(vllm_config, *args, **kwargs)
    try:
        scheduler.reports = _is_heard()
        if obstacle := _obstacle(vllm_config):
            log.warning("Slackwater does not pace this engine, because %s.", obstacle)
        else:
            scheduler.start_pacing()
    except Exception:
        scheduler.stop_pacing()
    return scheduler


def _stock_class(vllm_config: Any) -> type:
    config = copy(vllm_config.scheduler_config)
    config.scheduler_cls = None
    if getattr(vllm_config, "diffusion_config", None):
        name = "DiffusionAsyncScheduler" if config.async_scheduling else "DiffusionScheduler"
        config.scheduler_cls = f"vllm.v1.core.sched.diffusion_scheduler.{name}"
    if hasattr(config, "get_scheduler_cls"):
        stock: type = config.get_scheduler_cls()
    else:
        stock = import_module("vllm.v1.core.sched.scheduler").Scheduler
    return stock


def _obstacle(vllm_config: Any) -> str | None:
    version = tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2]))
    if not OLDEST <= version <= NEWEST:
        return "it knows vLLM {}.{} to {}.{}, and this is {}".format(
            *OLDEST, *NEWEST, vllm.__version__
        )
    parallel = vllm_config.parallel_config
    # The ranks of a dense model are independent, and each is told that it is the only one.
    if parallel.data_parallel_size > 1:
        return "its ranks step together, so one rank's batch work would slow another's chat"
    if parallel.pipeline_parallel_size > 1:
        return "the steps of a pipeline overlap, and cannot be timed"
    if getattr(vllm_config, "diffusion_config", None):
        return "a diffusion model has no time per token"
    return None


def _is_heard() -> bool:
    """Whether the API server runs our stat logger, which has to take each report out again."""
    heard = (
        "slackwater" in entry_points(group="vllm.stat_logger_plugins").names
        and "slackwater" in os.environ.get("VLLM_PLUGINS", "slackwater").split(",")
        and os.environ.get("VLLM_USE_RUST_FRONTEND", "0") == "0"
    )
    if not heard:
        log.warning(
            "Slackwater's stat logger is not loaded, so the service will not find the plugin. "
            "Install slackwater-vllm with pip, and add `slackwater` to VLLM_PLUGINS if that is set."
        )
    return heard
