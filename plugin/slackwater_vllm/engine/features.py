"""The features with which a prompt may be cut into small pieces, and a request may sit steps out.

vLLM has faults that its own scheduler rarely meets, and that pacing would meet all the time. So
each entry here has been shown to be safe, as `docs/plugin.md` says, and all else gets admission
only. That includes whatever vLLM adds later.
"""

import re
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields
from typing import Any

from slackwater_vllm.engine import needs
from slackwater_vllm.engine.pieces import CUT_FLAG, CUT_METHOD, reads_images_whole

SCHEDULERS = {"Scheduler", "AsyncScheduler"}
KV_MANAGERS = {"FullAttentionManager", "SlidingWindowManager", "MambaManager"}
KV_LAYERS = {
    *("AttentionSpec", "FullAttentionSpec", "SlidingWindowSpec", "EncoderOnlyAttentionSpec"),
    *("GDN_ATTN", "gdn_attention", "MAMBA2", "mamba2"),
}
LOOKUP_SPECULATION = {"ngram", "suffix"}
SPECULATION = {*LOOKUP_SPECULATION, "draft_model", "eagle", "eagle3", "mtp"}
# These may have any value. Every other field has to have its default.
ENGINE_SETTINGS = """
    model_config cache_config parallel_config scheduler_config device_config load_config
    attention_config kernel_config mamba_config offload_config lora_config speculative_config
    structured_outputs_config reasoning_config observability_config logging_config quant_config
    compilation_config profiler_config kv_events_config weight_transfer_config watchdog_config
    additional_config instance_id optimization_level performance_mode shutdown_timeout
"""
SCHEDULER_SETTINGS = """
    runner_type max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs
    long_prefill_token_threshold max_num_queued_reqs max_num_queued_tokens enable_chunked_prefill
    is_multimodal_model encoder_cache_size policy disable_chunked_mm_input scheduler_cls watermark
    disable_hybrid_kv_cache_manager scheduler_reserve_full_isl async_scheduling stream_interval
"""
CACHE_SETTINGS = """
    block_size hash_block_size gpu_memory_utilization kv_cache_memory_bytes cpu_kvcache_space_bytes
    num_gpu_blocks_override enable_extensible_kv_cache swap_space cpu_offload_gb sliding_window
    cache_dtype kv_cache_dtype_skip_layers skip_page_size_padded is_attention_free
    enable_prefix_caching prefix_caching_hash_algo prefix_cache_retention_interval
    swa_bounded_replay mamba_page_size_padded mamba_block_size mamba_cache_dtype
    mamba_ssm_cache_dtype mamba_cache_mode
"""
# From here on, the V2 runner keeps count of the accepted drafts of a request that brings none.
_RECURRENT_SPECULATION_SINCE = (0, 32)


def limitation(scheduler: Any, config: Any) -> str | None:
    """Why this engine gets admission only."""
    try:
        unproven = list(dict.fromkeys(_unproven(scheduler, config)))
    except (AttributeError, TypeError) as error:
        return f"its features cannot be read ({error})"
    return (
        f"pacing in full is not known to be safe with {', '.join(unproven)}" if unproven else None
    )


def _unproven(scheduler: Any, config: Any) -> Iterator[str]:
    if type(scheduler).__name__ not in SCHEDULERS:
        yield type(scheduler).__name__
    if not (hasattr(scheduler, CUT_FLAG) and hasattr(scheduler, CUT_METHOD)):
        yield f"a scheduler that lacks {CUT_METHOD} or {CUT_FLAG}"
    yield from _changed(config, ENGINE_SETTINGS)
    yield from _changed(config.scheduler_config, SCHEDULER_SETTINGS)
    yield from _changed(config.cache_config, CACHE_SETTINGS)
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(config.parallel_config, name, 1) > 1:
            yield name
    if getattr(config.model_config.multimodal_config, "video_pruning_rate", None):
        yield "video_pruning_rate"
    if getattr(scheduler, "prefix_replay_tokens", 0):
        yield "a window that is replayed after a prefix hit"

    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    kinds = {type(manager).__name__ for manager in managers}
    yield from sorted(kinds - KV_MANAGERS)
    yield from sorted(set(_layers(scheduler.kv_cache_config)) - KV_LAYERS)

    speculation = config.speculative_config and config.speculative_config.method
    recurrent = "MambaManager" in kinds
    if speculation and speculation not in SPECULATION:
        yield f"speculation by {speculation}"
    if speculation and recurrent:
        # Otherwise a request that has sat a step out goes on from the state of the wrong token.
        version = tuple(map(int, re.findall(r"\d+", needs.release())[:2]))
        new_runner = getattr(scheduler, "use_v2_model_runner", True)
        if not new_runner or version < _RECURRENT_SPECULATION_SINCE:
            yield "speculation on recurrent state in this model runner"
    # With each of these, vLLM moves the end of a piece by itself, and maybe into an image.
    if reads_images_whole(config):
        if recurrent:
            yield "whole images and recurrent state"
        if speculation and speculation not in LOOKUP_SPECULATION:
            yield "whole images and a draft model"
        if config.scheduler_config.long_prefill_token_threshold:
            yield "whole images and long_prefill_token_threshold"


def _layers(kv_cache_config: Any) -> Iterator[str]:
    for group in kv_cache_config.kv_cache_groups:
        holder = getattr(group, "kv_cache_spec", group)
        for spec in getattr(holder, "kv_cache_specs", {"": holder}).values():
            kind = getattr(spec, "mamba_type", type(spec).__name__)
            yield getattr(kind, "name", kind)


def _changed(config: Any, free: str) -> Iterator[str]:
    names = free.split()
    for field in fields(config):
        is_setting = field.init and field.name not in names and not field.name.startswith("_")
        if is_setting and getattr(config, field.name) != _default(field):
            yield field.name


def _default(field: Field[Any]) -> Any:
    if field.default_factory is not MISSING:
        return field.default_factory()
    # Pydantic keeps a default inside its own description of the field.
    described = getattr(field.default, "get_default", None)
    return described(call_default_factory=True) if described else field.default
