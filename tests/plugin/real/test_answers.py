"""A whole vLLM on the CPU, with tiny models of random weights: pacing changes no answer."""

import gc
import random
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch
import transformers
from vllm import EngineArgs, ModelRegistry, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor import Executor

from slackwater_vllm.engine.full import FullSelector

pytestmark = pytest.mark.skipif(
    not Path(find_spec("vllm").origin).is_relative_to(sysconfig.get_path("platlib")),
    reason="Only the installed release has kernels for this environment.",
)

SHAPE = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    # With the usual small weights, an answer would hardly depend on its prompt.
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}
MODELS = {
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **SHAPE, sliding_window=48, layer_types=["sliding_attention", "full_attention"]
    ),
    "qwen3": lambda: transformers.Qwen3Config(**SHAPE),
    "granite4": lambda: transformers.GraniteMoeHybridConfig(
        **SHAPE,
        layer_types=["mamba", "attention"],
        num_local_experts=0,
        shared_intermediate_size=256,
        mamba_n_heads=4,
        mamba_d_head=64,
        mamba_d_state=16,
        mamba_chunk_size=32,
    ),
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
CASES = {
    "gemma3": ("gemma3", {}),
    "gemma3-async": ("gemma3", {"async_scheduling": True}),
    # On a CPU, vLLM itself fails to cache the state of Mamba 2.
    "granite4": ("granite4", {"enable_prefix_caching": False}),
    # This comes last, since no other engine can start in the process after it.
    "qwen3-ngram": ("qwen3", {"speculative_config": NGRAM}),
}


@pytest.fixture
def engine(request, tmp_path, monkeypatch):
    model, flags = CASES[request.param]
    for name, value in {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }.items():
        monkeypatch.setenv(name, value)
    # An engine that stops would have every later collection walk through torch and vLLM again.
    monkeypatch.setattr(gc, "unfreeze", lambda: None)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    weights = transformers.AutoModelForCausalLM.from_config(MODELS[model]())
    weights.save_pretrained(tmp_path)
    # Given only a name, vLLM would start another process to look at the class.
    name = type(weights).__name__
    if module := getattr(ModelRegistry.models[name], "module_name", None):
        ModelRegistry.register_model(name, resolve_name(f"{module}:{name}"))
    config = EngineArgs(
        model=str(tmp_path),
        skip_tokenizer_init=True,
        dtype="float32",
        enforce_eager=True,
        max_model_len=512,
        max_num_seqs=8,
        max_num_batched_tokens=512,
        block_size=32,
        kv_cache_memory_bytes=2**26,
        scheduler_cls="slackwater_vllm.Scheduler",
        **{"enable_prefix_caching": True} | flags,
    ).create_engine_config()
    # vLLM turns this off on a CPU, where it gains nothing.
    config.scheduler_config.async_scheduling = flags.get("async_scheduling", False)
    engine = LLMEngine(config, Executor.get_class(config), log_stats=False)
    yield engine
    engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()


def answers(engine, requests, beside=None):
    """`beside` is a chat, which is sent again whenever it ends."""
    for name, (prompt, params, priority) in requests.items():
        engine.add_request(name, {"prompt_token_ids": prompt}, params, priority=priority)
    ended, chats = {}, 0
    while engine.has_unfinished_requests():
        if beside and requests.keys() - ended.keys() and (not chats or f"chat{chats}" in ended):
            chats += 1
            engine.add_request(f"chat{chats}", {"prompt_token_ids": beside[0]}, beside[1])
        ended |= {
            out.request_id: list(out.outputs[0].token_ids) for out in engine.step() if out.finished
        }
    return ended


@pytest.mark.parametrize("engine", CASES, indirect=True)
def test_answers_beside_chat_equal_the_direct_ones(engine):
    scheduler, rng = engine.engine_core.engine_core.scheduler, random.Random(0)
    assert isinstance(scheduler.selector, FullSelector), scheduler.reason
    greedy = {"temperature": 0, "max_tokens": 16, "ignore_eos": True, "detokenize": False}
    kinds = [{}, {"frequency_penalty": 1.0}]
    # Drafts use up random numbers, and a request that sits a step out loses its drafts.
    if not scheduler.num_spec_tokens:
        kinds.append({"temperature": 1.0, "seed": 7})
    shared = rng.choices(range(512), k=70)
    batch = {
        f"b{n}": (
            shared * (n % 2) + rng.choices(range(512), k=rng.randint(60, 140)),
            SamplingParams(**greedy | kinds[n % len(kinds)]),
            10,
        )
        for n in range(6)
    }
    chat = rng.choices(range(512), k=20), SamplingParams(**greedy | {"max_tokens": 100})
    direct = {}
    for name, (prompt, params, _) in {**batch, "chat": (*chat, 0)}.items():
        direct |= answers(engine, {name: (prompt, params, 0)})
        assert engine.reset_prefix_cache()
    assert len(set(map(tuple, direct.values()))) == len(direct)

    steps, schedule = [], scheduler.schedule

    def timed_schedule(*args):
        steps.append(schedule(*args))
        clock.now += 0.01 + 0.0007 * steps[-1].total_num_scheduled_tokens
        return steps[-1]

    # On this clock, pieces are tiny and few requests fit in a step, however fast the machine is.
    clock, scheduler.schedule = SimpleNamespace(now=0.0), timed_schedule
    scheduler.tracker.set_clocks(lambda: clock.now, lambda: 0.0)
    paced = answers(engine, batch, beside=chat)

    assert paced == {name: direct[name if name in batch else "chat"] for name in paced}
    for name, (prompt, params, _) in batch.items():
        again = answers(engine, {"again": (prompt, params, 0)})
        assert again["again"] == direct[name], "the prefix cache was left with the wrong KV"
    assert scheduler.tracker
    ran = [
        {name.split("-")[0]: n for name, n in step.num_scheduled_tokens.items()} for step in steps
    ]
    turns = [n for n, step in enumerate(ran) if "b0" in step]
    assert len(turns) > 16, "its prompt was not cut"
    sat_out = [[n for n, step in enumerate(ran) if name in step][-10:] for name in batch]
    assert any(last[-1] - last[0] >= len(last) for last in sat_out), "no decode sat a step out"
