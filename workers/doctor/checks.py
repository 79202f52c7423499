"""What can be learned about a backend without running its model."""

import os
import re
from itertools import pairwise
from typing import Any

from app.backends.engines import OTHER, VLLM, recognise
from slackwater_vllm.report import VERSION
from slackwater_vllm.settings import KEY_VARIABLE
from workers.doctor.findings import Diagnosis, Level
from workers.engines.load import Reading, parse_page
from workers.engines.vllm.client import Client
from workers.engines.vllm.failures import Failure
from workers.governor.signals import EngineSample, PluginSample

# Two replicas that are picked at random stay hidden once in 2,000 times.
_SCRAPES = 12
_PLUGIN_FIX = (
    "In vLLM's environment, run `pip install ./plugin` from a clone of Slackwater, or "
    '`pip install "git+URL#subdirectory=plugin"` with the URL of its repository. '
    "Then start vLLM with --scheduler-cls slackwater_vllm.Scheduler, and with the same secret in "
    f"{KEY_VARIABLE} as the service."
)
_ROUTER_FIX = (
    "Give each replica's own address as a --backend. If you cannot, install the plugin on every "
    "replica, or state `open_requests` for this backend in the contract."
)


def connect(url: str) -> Client:
    return Client(url, os.environ.get("SLACKWATER_BACKEND_API_KEY", "").strip())


async def read_sample(url: str) -> EngineSample | None:
    """On a new connection, which lets a load balancer show its other replicas."""
    async with connect(url) as client:
        return parse_page(await client.page("/metrics", absent_on_error=True), VLLM).sample


async def check_models(client: Client, diagnosis: Diagnosis) -> list[dict[str, Any]]:
    """The entries of `/v1/models`. Without any, nothing else is worth asking."""
    try:
        models, status = await client.models(), 200
    except Failure as failure:
        if failure.status is None:
            diagnosis.unanswered(client.url, failure)
            return []
        models, status = {}, failure.status
    if status in (401, 403):
        complaint = "refuses the" if client.api_key else "wants an"
        diagnosis.add(
            Level.PROBLEM,
            f"The backend {complaint} API key (HTTP {status}).",
            "Set SLACKWATER_BACKEND_API_KEY to the key that vLLM was given with --api-key.",
        )
    elif not models:
        diagnosis.add(
            Level.PROBLEM,
            f"{client.url}/v1/models lists no model (HTTP {status}).",
            "Give vLLM's root URL, such as http://localhost:8000, once it has loaded its model.",
        )
    else:
        engine = diagnosis.engine = recognise(models)
        if engine is not OTHER:
            diagnosis.observed["engine"] = engine.name
        page = await client.page("/version", absent_on_error=True) if engine is VLLM else ""
        server = " ".join([engine.title, *re.findall(r'"version": ?"(.*?)"', page)])
        diagnosis.add(
            Level.OK, f"{server} answers at {client.url}, and serves {', '.join(models)}."
        )
        for advice in engine.advice:
            diagnosis.add(Level.NOTE, advice)
    return list(models.values())


def check_gauges(reading: Reading, diagnosis: Diagnosis) -> None:
    """For an engine that only counts its requests."""
    if reading.load:
        diagnosis.add(
            Level.OK,
            f"/metrics counts its requests, so batch work gives way to chat. Now it has "
            f"{reading.load.requests}. No priority is sent, and chat's latency is not measured.",
        )
    else:
        text = "/metrics does not count its requests, so chat is invisible and little is sent."
        diagnosis.add(Level.WARNING, text, diagnosis.engine.metrics_advice)


def check_router(reading: Reading, diagnosis: Diagnosis) -> bool:
    """Whether the URL is that of a router that counts the requests of several replicas."""
    counts = reading.load or reading.sample
    if not (counts and counts.by_replica):
        return False
    text = f"This is a router, with {len(counts.by_replica)} replicas."
    if reading.sample:
        _check_plugin(reading.sample.plugin, diagnosis)
    if diagnosis.has_plugin:
        diagnosis.add(Level.OK, f"{text} Each has the plugin, or is declared to.")
    else:
        how = "Slackwater reads their own /metrics if it can reach them, or else only this count."
        diagnosis.add(Level.NOTE, f"{text} {how}", _ROUTER_FIX)
    return True


async def check_metrics(url: str, diagnosis: Diagnosis) -> EngineSample | None:
    """A reading of `/metrics`, if that describes one server."""
    samples = [sample for _ in range(_SCRAPES) if (sample := await read_sample(url))]
    if not samples:
        diagnosis.add(
            Level.WARNING,
            "There is no vLLM /metrics, so chat is invisible. Slackwater will go by its own "
            "timings and by 429 and 503 replies, and send less. The plugin, prefix caching and "
            "replicas cannot be checked.",
            diagnosis.engine.metrics_advice,
        )
        return None

    sample = samples[-1]
    diagnosis.observed["engine"] = "vllm"
    _check_plugin(sample.plugin, diagnosis)
    diagnosis.add(Level.OK, f"Now {sample.running} requests run and {sample.waiting} wait.")
    _check_cache(sample, diagnosis)
    went_back = any(
        later.prompt_tokens < earlier.prompt_tokens
        or later.generated_tokens < earlier.generated_tokens
        for earlier, later in pairwise(samples)
    )
    if went_back or len({sample.started_at for sample in samples}) > 1:
        diagnosis.add(
            Level.NOTE,
            "This URL hides several replicas: successive /metrics pages come from different "
            "servers. Slackwater sums them, and cannot choose which one gets a request.",
            _ROUTER_FIX,
        )
        return None
    ranks = f", with {sample.ranks} data-parallel ranks" if sample.ranks > 1 else ""
    diagnosis.add(Level.OK, f"{len(samples)} readings of /metrics came from one server{ranks}.")
    return sample


async def check_tokenizer(client: Client, model: str, diagnosis: Diagnosis) -> None:
    try:
        await client.count_tokens({"model": model, "prompt": "tide"})
        diagnosis.add(Level.OK, "/tokenize works, so a class's limit on prompts is exact.")
    except Failure:
        diagnosis.add(
            Level.NOTE,
            "/tokenize is missing, so a class's limit on prompts goes by an estimate.",
            "Let it through any proxy. It lies outside /v1.",
        )


def _check_plugin(plugin: PluginSample | None, diagnosis: Diagnosis) -> None:
    diagnosis.has_plugin = plugin is not None and plugin.active is not False
    if plugin and plugin.version not in ("", VERSION):
        diagnosis.add(
            Level.WARNING,
            f"The plugin's version is {plugin.version}, and this one is {VERSION}.",
            _PLUGIN_FIX,
        )
    if plugin is None:
        diagnosis.add(
            Level.NOTE,
            "Slackwater's plugin is absent, so batch work is paced from outside. With it, batches "
            "get more of the engine, and chat's p50 and p95 are measured.",
            _PLUGIN_FIX,
        )
    elif plugin.active is None:
        diagnosis.add(
            Level.NOTE,
            "Slackwater's plugin is loaded, but cannot say whether it paces until the engine has "
            "run a step, in each data-parallel rank.",
            "Send vLLM any request, and run the doctor again.",
        )
    elif plugin.active:
        release = f" in vLLM {plugin.release}" if plugin.release else ""
        diagnosis.add(
            Level.OK,
            f"Slackwater's plugin is active{release}, at version {plugin.version}, and paces batch "
            f"work from inside. Now the engine has {plugin.chat_requests} chat and "
            f"{plugin.batch_requests} batch requests.",
        )
        if plugin.admission_only:
            diagnosis.add(Level.WARNING, f"{plugin.shortfall}. Batches get less of the engine.")
    else:
        diagnosis.add(
            Level.PROBLEM,
            f"{plugin.shortfall}. Batch work is paced from outside.",
            "Search vLLM's log for Slackwater, and see docs/plugin.md for what it supports. After "
            "a fault, restart vLLM.",
        )


def _check_cache(sample: EngineSample, diagnosis: Diagnosis) -> None:
    if sample.block_size is None:
        diagnosis.add(Level.NOTE, "/metrics does not say whether prefix caching is on.")
        return
    diagnosis.observed["enable_prefix_caching"] = sample.prefix_caching
    if sample.kv_tokens is None:
        diagnosis.add(Level.OK, "This model keeps no KV cache, so prefix caching does not apply.")
    elif sample.prefix_caching:
        diagnosis.add(
            Level.OK,
            f"Prefix caching is on: {sample.kv_tokens:,} tokens, in blocks of {sample.block_size}.",
        )
    elif diagnosis.has_plugin:
        diagnosis.add(Level.OK, "Prefix caching is off, and the plugin does not need it.")
    else:
        diagnosis.add(
            Level.NOTE,
            "Prefix caching is off, so a request that was closed computes its prompt again.",
            "Start vLLM with --enable-prefix-caching.",
        )
