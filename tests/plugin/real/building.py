"""vLLM's real schedulers and requests, with no model behind them, in each release that we know."""

import inspect
from copy import copy
from dataclasses import dataclass
from functools import cache

import torch
from vllm.config import CacheConfig, DeviceConfig, LoRAConfig, SchedulerConfig, VllmConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.utils.hashing import sha256
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.request import Request

import slackwater_vllm

BLOCK = 16
init_none_hash(sha256)
_HASHER = get_request_block_hasher(BLOCK, sha256)
_NO_EOS = {"eos_token_id": None} if "eos_token_id" in inspect.signature(Request).parameters else {}


@dataclass(frozen=True)
class Setup:
    asynchronous: bool = False
    policy: str = "priority"
    slots: int = 6
    blocks: int = 40
    tokens: int = 128
    caching: bool = True
    chunked: bool = True
    pooling: bool = False
    adapters: int = 0
    drafts: int = 0
    image_tokens: int = 0
    """The size of the encoder's cache."""
    new_runner: bool = False


class _Zero(int):
    def __call__(self, *_, **__):
        return self


class _Plain:
    """A part of the configuration in which every feature that is not named is off."""

    def __init__(self, **named):
        vars(self).update(named)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Zero()


@cache
def _default_config():
    return VllmConfig(device_config=DeviceConfig("cpu"))


def config_for(setup):
    config = copy(_default_config())
    config.parallel_config = copy(config.parallel_config)
    config.model_config = _Plain(
        architectures=[], max_model_len=4096, runner_type="pooling" if setup.pooling else "generate"
    )
    config.scheduler_config = SchedulerConfig(
        max_model_len=setup.tokens,
        is_encoder_decoder=False,
        max_num_seqs=setup.slots,
        max_num_batched_tokens=setup.tokens,
        enable_chunked_prefill=setup.chunked,
        async_scheduling=setup.asynchronous,
        policy=setup.policy,
        scheduler_cls="slackwater_vllm.Scheduler",
    )
    config.cache_config = CacheConfig(block_size=BLOCK, enable_prefix_caching=setup.caching)
    config.cache_config.num_gpu_blocks = setup.blocks
    if setup.adapters:
        config.lora_config = LoRAConfig(max_loras=setup.adapters)
    if setup.drafts:
        config.speculative_config = _Plain(num_speculative_tokens=setup.drafts)
    return config


def stock_class(setup):
    return AsyncScheduler if setup.asynchronous else Scheduler


def build(setup, stock=False, config=None):
    spec = FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float32)
    # An encoder keeps no KV.
    groups = [KVCacheGroupSpec(["layer"], spec)] if setup.blocks > 1 else []
    scheduler = (stock_class(setup) if stock else slackwater_vllm.Scheduler)(
        vllm_config=config or config_for(setup),
        kv_cache_config=KVCacheConfig(setup.blocks, [], groups),
        structured_output_manager=_Plain(
            accept_tokens=lambda *_: True, validate_tokens=lambda _, tokens: tokens
        ),
        block_size=BLOCK,
        mm_registry=_Plain(),
        log_stats=True,
    )
    scheduler.use_v2_model_runner = setup.new_runner
    if setup.image_tokens:
        scheduler.max_num_encoder_input_tokens = setup.image_tokens
        scheduler.encoder_cache_manager = EncoderCacheManager(setup.image_tokens)
    return scheduler


@dataclass(frozen=True)
class Ask:
    name: str
    prompt: tuple
    answer_tokens: int = 4
    priority: int = 0
    at: float = 0.0
    adapter: int = 0
    grammar_at: float | None = None
    abort_at: float | None = None
    images: tuple = ()
    """The offset and length of each."""
    salt: str | None = None
    seed: int | None = None


def request_for(ask, setup, now):
    grammar = None if ask.grammar_at is None else StructuredOutputsParams(regex=".*")
    sampling = SamplingParams(
        max_tokens=ask.answer_tokens, structured_outputs=grammar, seed=ask.seed
    )
    images = [
        MultiModalFeatureSpec(None, "image", f"{ask.name}/{at}", PlaceholderRange(at, length))
        for at, length in ask.images
    ]
    pooling = PoolingParams(task="embed", skip_reading_prefix_cache=False)
    return Request(
        request_id=ask.name,
        prompt_token_ids=list(ask.prompt),
        sampling_params=None if setup.pooling else sampling,
        pooling_params=pooling if setup.pooling else None,
        arrival_time=now,
        mm_features=images,
        lora_request=LoRARequest(f"a{ask.adapter}", ask.adapter, "none") if ask.adapter else None,
        cache_salt=ask.salt,
        priority=ask.priority,
        block_hasher=_HASHER if setup.caching else None,
        **_NO_EOS,
    )
