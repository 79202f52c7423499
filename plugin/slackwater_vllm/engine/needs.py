"""What the plugin needs of vLLM. Without any of it, vLLM gets its own scheduler.

It is checked on classes and on the configuration, so the API server comes to the engine's verdict.
"""

import os
from collections.abc import Iterator
from copy import copy
from importlib import import_module
from importlib.metadata import entry_points
from inspect import unwrap
from pkgutil import resolve_name
from typing import Any

SCHEDULER = """
    add_request schedule update_from_output has_requests get_num_unfinished_requests make_stats
    requests running waiting finished_req_ids max_num_running_reqs max_num_scheduled_tokens
    num_spec_tokens kv_cache_manager _preempt_request
"""
CLASSES = {
    "request:Request": """
        priority arrival_time cache_salt status is_prefill_chunk num_tokens num_computed_tokens
        num_output_tokens spec_token_ids block_hashes mm_features has_encoder_inputs lora_request
        structured_output_request
    """,
    "request:RequestStatus": "RUNNING",
    "core.sched.request_queue:RequestQueue": "add_request remove_requests",
    "core.sched.output:SchedulerOutput": "num_scheduled_tokens preempted_req_ids",
    "core.sched.output:NewRequestData": "block_ids num_computed_tokens",
    "core.sched.output:CachedRequestData": "new_block_ids num_computed_tokens num_output_tokens",
    "core.kv_cache_manager:KVCacheManager": "allocate_slots block_pool coordinator",
    "core.kv_cache_coordinator:KVCacheCoordinator": "find_longest_cache_hit single_type_managers",
    "core.block_pool:BlockPool": "free_block_queue get_num_free_blocks num_gpu_blocks",
    "core.kv_cache_utils:FreeKVCacheBlockQueue": "append_n popleft_n remove fake_free_list_head",
    "metrics.stats:SchedulerStats": "waiting_lora_adapters",
}
"""Each is under `vllm.v1`."""
QUEUE_LIMITS = ("max_num_queued_reqs", "max_num_queued_tokens")


def release() -> str:
    return str(getattr(import_module("vllm"), "__version__", "of an unknown release"))


def stock_class(vllm_config: Any) -> type:
    """The scheduler that vLLM would have chosen without the flag."""
    config = copy(vllm_config.scheduler_config)
    vars(config)["scheduler_cls"] = None
    if getattr(vllm_config, "diffusion_config", None):
        name = "DiffusionAsyncScheduler" if config.async_scheduling else "DiffusionScheduler"
        config.scheduler_cls = f"vllm.v1.core.sched.diffusion_scheduler.{name}"
    stock: type = config.get_scheduler_cls()
    return stock


def obstacle(vllm_config: Any, in_api_server: bool = False) -> str | None:
    """Why this engine cannot be paced at all."""
    if missing := list(_missing(stock_class(vllm_config))):
        return f"it lacks {', '.join(missing)}"
    parallel = vllm_config.parallel_config
    # The ranks of a dense model are independent, and each is told that it is the only one.
    if parallel.data_parallel_size > 1 and (not in_api_server or vllm_config.model_config.is_moe):
        return "its ranks step together, so one rank's batch work would slow another's chat"
    if parallel.pipeline_parallel_size > 1:
        return "the steps of a pipeline overlap, and cannot be timed"
    if getattr(vllm_config, "diffusion_config", None):
        return "a diffusion model has no time per token"
    if any(queue_limits(vllm_config)) and (api_servers(vllm_config) > 1 or not has_stat_logger()):
        return "it has a queue limit, and not every API server can be told to leave batch work out"
    return None


def queue_limits(vllm_config: Any) -> list[int]:
    """In the order of `QUEUE_LIMITS`, with 0 for none."""
    return [getattr(vllm_config.scheduler_config, name, None) or 0 for name in QUEUE_LIMITS]


def api_servers(vllm_config: Any) -> int:
    return int(getattr(vllm_config.parallel_config, "_api_process_count", 1))


def has_stat_logger() -> bool:
    """Whether the API server runs our stat logger, which has to take each report out again."""
    return (
        "slackwater" in entry_points(group="vllm.stat_logger_plugins").names
        and "slackwater" in os.environ.get("VLLM_PLUGINS", "slackwater").split(",")
        and os.environ.get("VLLM_USE_RUST_FRONTEND", "0") == "0"
    )


def names_of(owner: type) -> set[str]:
    """Its members, and the attributes that its constructors set."""
    names = set(dir(owner))
    for base in owner.__mro__:
        if code := getattr(unwrap(vars(base).get("__init__", len)), "__code__", None):
            names.update(code.co_names)
    return names


def _missing(scheduler: type) -> Iterator[str]:
    wanted = {scheduler: SCHEDULER}
    for path, names in CLASSES.items():
        try:
            wanted[resolve_name(f"vllm.v1.{path}")] = names
        except (ImportError, AttributeError):
            yield f"vllm.v1.{path}"
    for owner, names in wanted.items():
        present = names_of(owner)
        yield from (f"{owner.__name__}.{name}" for name in names.split() if name not in present)
