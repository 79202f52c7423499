"""vLLM's real schedulers and requests, with no model behind them, in each release that we know."""

import inspect
import os
from copy import copy
from dataclasses import dataclass, fields
from functools import cache
from unittest.mock import patch

import torch
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    LoRAConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

import slackwater_vllm
from slackwater_vllm.engine import needs
from slackwater_vllm.settings import KEY_VARIABLE

BLOCK, WINDOW, KEY = 16, 32, "the operator's key"
init_none_hash(sha256)
_HASHER = get_request_block_hasher(BLOCK, sha256)
_NO_EOS = {"eos_token_id": None} if "eos_token_id" in inspect.signature(Request).parameters else {}
_STATS = next(name for name in inspect.signature(Scheduler).parameters if name.endswith("_stats"))
HAS_QUEUE_LIMITS = "max_num_queued_reqs" in {field.name for field in fields(SchedulerConfig)}
RELEASE = tuple(map(int, needs.release().split(".")[:2]))
HAS_PAUSE = hasattr(Scheduler, "set_pause_state")
HAS_OLD_RUNNER = "use_v2_model_runner" in needs.names_of(Scheduler)

os.environ[KEY_VARIABLE] = KEY
# The plugin is not installed here, and `ApiServer` runs its stat logger.
needs.has_stat_logger = lambda: True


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
    drafter: str = "ngram"
    image_tokens: int = 0
    """The size of the encoder's cache."""
    whole_images: bool = False
    new_runner: bool = not HAS_OLD_RUNNER
    groups: tuple = ("full",)
    """Each KV group is `full`, `window`, `recurrent` or `local`."""
    connector: bool = False
    queued_requests: int | None = None
    queued_tokens: int | None = None
    unknown_setting: bool = False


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
        multimodal_config=None,
        architectures=[],
        max_model_len=4096,
        runner_type="pooling" if setup.pooling else "generate",
    )
    limits = {
        "max_num_queued_reqs": setup.queued_requests,
        "max_num_queued_tokens": setup.queued_tokens,
    }
    config.scheduler_config = SchedulerConfig(
        max_model_len=setup.tokens,
        is_encoder_decoder=False,
        max_num_seqs=setup.slots,
        max_num_batched_tokens=setup.tokens,
        enable_chunked_prefill=setup.chunked,
        disable_chunked_mm_input=setup.whole_images,
        async_scheduling=setup.asynchronous,
        policy=setup.policy,
        scheduler_cls="slackwater_vllm.Scheduler",
        **(limits if HAS_QUEUE_LIMITS else {}),
    )
    config.cache_config = CacheConfig(block_size=BLOCK, enable_prefix_caching=setup.caching)
    config.cache_config.num_gpu_blocks = setup.blocks
    if "recurrent" in setup.groups and setup.caching:
        config.cache_config.mamba_cache_mode = "align"
    if setup.unknown_setting:
        config.cache_config = _with_new_setting(config.cache_config)
    if setup.adapters:
        config.lora_config = LoRAConfig(max_loras=setup.adapters)
    if setup.drafts:
        config.speculative_config = _speculation(setup)
    if setup.connector:
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="Offloading",
            kv_connector_module_path="tests.plugin.real.connector",
            kv_role="kv_both",
        )
        config.scheduler_config.disable_hybrid_kv_cache_manager = True
    return config


def _with_new_setting(config):
    @dataclass
    class Later(type(config)):
        from_a_later_release: bool = False

    config.__class__, config.from_a_later_release = Later, True
    return config


def _speculation(setup):
    eagle = setup.drafter == "eagle"
    counts = {
        "num_scheduled_spec_tokens": setup.drafts,
        "num_lookahead_tokens": setup.drafts * eagle,
        "num_prefill_lookahead_tokens": int(eagle),
    }
    return _Plain(
        method=setup.drafter,
        num_speculative_tokens=setup.drafts,
        num_spec_tokens_for_verification=setup.drafts,
        use_eagle=lambda: eagle,
        use_eagle_block_drop=lambda: eagle,
        speculator_config=_Plain(**counts),
    )


def _group(kind, setup):
    attention = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float32}
    state = {
        "block_size": BLOCK if setup.caching else 4096,
        "shapes": ((8,),),
        "dtypes": (torch.float32,),
    }
    name, parameters = {
        "full": ("FullAttention", {}),
        "window": ("SlidingWindow", {"sliding_window": WINDOW}),
        "local": ("ChunkedLocalAttention", {"attention_chunk_size": WINDOW}),
        "recurrent": ("Mamba", {"num_speculative_blocks": setup.drafts}),
    }[kind]
    recurrent = kind == "recurrent"
    if hasattr(kv, "KVCacheGroupSpec"):
        mode = {"mamba_cache_mode": "align" if setup.caching else "none"}
        layer = state | mode if recurrent else attention
        return kv.KVCacheGroupSpec([kind], getattr(kv, f"{name}Spec")(**layer, **parameters))
    # Later releases describe a layer's memory apart from how its blocks are managed.
    manager = getattr(managers, f"{name}Manager")
    parameters |= {"enable_prefix_caching": setup.caching} if recurrent else {}
    spec = kv.MambaSpec(**state) if recurrent else kv.AttentionSpec(**attention)
    managed = kv.ManagerConfig(manager, manager.Params(**parameters))
    return kv.KVCacheGroup({kind: spec}, managed, spec.block_size)


def stock_class(setup):
    return AsyncScheduler if setup.asynchronous else Scheduler


def build(setup, stock=False, config=None):
    groups = [_group(kind, setup) for kind in setup.groups]
    runner = {"VLLM_USE_V2_MODEL_RUNNER": str(int(setup.new_runner))}
    with patch.dict(os.environ, runner):
        scheduler = (stock_class(setup) if stock else slackwater_vllm.Scheduler)(
            vllm_config=config or config_for(setup),
            kv_cache_config=kv.KVCacheConfig(setup.blocks, [], groups),
            structured_output_manager=_Plain(
                accept_tokens=lambda *_: True,
                validate_tokens=lambda _, tokens: tokens,
                trim_spec_tokens=lambda _, tokens: tokens,
            ),
            block_size=4096 if "recurrent" in setup.groups and not setup.caching else BLOCK,
            mm_registry=_Plain(),
            **{_STATS: True},
        )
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
    offloaded: int = 0
    """The tokens of its prompt that the KV connector can load."""
    salt: str | None = None
    settings: object = None
    """What the operator sends with it."""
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
        cache_salt=ask.settings.to_salt(KEY, now) if ask.settings else ask.salt,
        priority=ask.priority,
        block_hasher=_HASHER if setup.caching else None,
        **_NO_EOS,
    )
