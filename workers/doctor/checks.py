"""What can be learned about a backend without running its model."""

from itertools import pairwise
from typing import Any

from app.backends.engines import OTHER, VLLM, recognise, unmasked
from slackwater_vllm.report import VERSION
from slackwater_vllm.settings import KEY_VARIABLE
from workers.doctor.findings import Level, Report
from workers.doctor.target import Target
from workers.engines.load import WORKERS_ROUTE, parse_workers, worker_urls
from workers.engines.vllm.replicas import Replicas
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


async def check_models(target: Target, report: Report) -> list[dict[str, Any]]:
    """The entries of `/v1/models`. Without any, nothing else is worth asking."""
    reply = await target.call("/v1/models")
    data = reply.field("data") if reply.status == 200 else None
    cards = data if isinstance(data, list) else []
    cards = [card for card in cards if isinstance(card, dict) and isinstance(card.get("id"), str)]
    if cards:
        names = ", ".join(card["id"] for card in cards)

        async def read_metrics() -> str:
            return (await target.call("/metrics")).text

        models = await unmasked({card["id"]: card for card in cards}, read_metrics)
        engine = report.engine = recognise(models)
        if engine is not OTHER:
            report.observed["engine"] = engine.name
        version = engine is VLLM and (await target.call("/version")).field("version")
        server = f"{engine.title} {version}" if version else engine.title
        report.add(Level.OK, f"{server} answers at {target.url}, and serves {names}.")
        for advice in engine.advice:
            report.add(Level.NOTE, advice)
    elif reply.status in (401, 403):
        report.add(
            Level.PROBLEM,
            f"The backend {'refuses the' if target.has_key else 'wants an'} API key "
            f"(HTTP {reply.status}).",
            "Set SLACKWATER_BACKEND_API_KEY to the key that vLLM was given with --api-key.",
        )
    else:
        report.add(
            Level.PROBLEM,
            f"{target.url}/v1/models lists no model (HTTP {reply.status}).",
            "Give vLLM's root URL, such as http://localhost:8000, once it has loaded its model.",
        )
    return cards


async def check_gauges(target: Target, report: Report) -> None:
    """For an engine that only counts its requests."""
    if load := (await target.read(report.engine)).load:
        report.add(
            Level.OK,
            f"/metrics counts its requests, so batch work gives way to chat. Now it has "
            f"{load.requests}. No priority is sent, and chat's latency is not measured.",
        )
    else:
        text = "/metrics does not count its requests, so chat is invisible and little is sent."
        report.add(Level.WARNING, text, report.engine.metrics_advice)


async def check_router(target: Target, report: Report, plugin_declared: bool) -> bool:
    """Whether the URL is that of a router that counts the requests of several replicas."""
    sample, load = await target.read(VLLM)
    workers = "" if load else (await target.call(WORKERS_ROUTE)).text
    load = load or parse_workers(workers, sample)
    if load is None or (sample and load.replicas < 2):
        return False
    text = f"This is a router, with {load.replicas} replicas."
    if sample:
        urls, shown = worker_urls(workers), sample.plugin
        _check_plugin(shown and await Replicas().plugin(urls, shown, plugin_declared), report)
    if report.has_plugin:
        report.add(Level.OK, f"{text} Each has the plugin, or is declared to.")
    else:
        text += (
            " Slackwater reads their own /metrics if it can reach them, or else only this count."
        )
        report.add(Level.NOTE, text, _ROUTER_FIX)
    return True


async def check_metrics(target: Target, report: Report) -> EngineSample | None:
    """A reading of `/metrics`, if that describes one server."""
    samples = [sample for _ in range(_SCRAPES) if (sample := await target.sample())]
    if not samples:
        report.add(
            Level.WARNING,
            "There is no vLLM /metrics, so chat is invisible. Slackwater will go by its own "
            "timings and by 429 and 503 replies, and send less. The plugin, prefix caching and "
            "replicas cannot be checked.",
            report.engine.metrics_advice,
        )
        return None

    sample = samples[-1]
    report.observed["engine"] = "vllm"
    _check_plugin(sample.plugin, report)
    _check_signals(sample, report)
    _check_cache(sample, report)
    went_back = any(
        later.prompt_tokens < earlier.prompt_tokens
        or later.generated_tokens < earlier.generated_tokens
        for earlier, later in pairwise(samples)
    )
    if went_back or len({sample.started_at for sample in samples}) > 1:
        report.add(
            Level.NOTE,
            "This URL hides several replicas: successive /metrics pages come from different "
            "servers. Slackwater sums them, and cannot choose which one gets a request.",
            _ROUTER_FIX,
        )
        return None
    ranks = f", with {sample.ranks} data-parallel ranks" if sample.ranks > 1 else ""
    report.add(Level.OK, f"{len(samples)} readings of /metrics came from one server{ranks}.")
    return sample


async def check_tokenizer(target: Target, model: str, report: Report) -> None:
    tokens = (await target.call("/tokenize", {"model": model, "prompt": "tide"})).field("tokens")
    if tokens:
        report.add(Level.OK, "/tokenize works, so a class's limit on prompts is exact.")
    else:
        report.add(
            Level.NOTE,
            "/tokenize is missing, so a class's limit on prompts goes by an estimate.",
            "Let it through any proxy. It lies outside /v1.",
        )


def _check_plugin(plugin: PluginSample | None, report: Report) -> None:
    report.has_plugin = plugin is not None and plugin.active is not False
    if plugin and plugin.version not in ("", VERSION):
        report.add(
            Level.WARNING,
            f"The plugin's version is {plugin.version}, and this one is {VERSION}.",
            _PLUGIN_FIX,
        )
    if plugin is None:
        report.add(
            Level.NOTE,
            "Slackwater's plugin is absent, so batch work is paced from outside. With it, batches "
            "get more of the engine, and chat's p50 and p95 are measured.",
            _PLUGIN_FIX,
        )
    elif plugin.active is None:
        report.add(
            Level.NOTE,
            "Slackwater's plugin is loaded, but cannot say whether it paces until the engine has "
            "run a step, in each data-parallel rank.",
            "Send vLLM any request, and run the doctor again.",
        )
    elif plugin.active:
        release = f" in vLLM {plugin.release}" if plugin.release else ""
        report.add(
            Level.OK,
            f"Slackwater's plugin is active{release}, at version {plugin.version}, and paces batch "
            f"work from inside. Now the engine has {plugin.chat_requests} chat and "
            f"{plugin.batch_requests} batch requests.",
        )
        if plugin.admission_only:
            report.add(Level.WARNING, f"{plugin.shortfall}. Batches get less of the engine.")
    else:
        report.add(
            Level.PROBLEM,
            f"{plugin.shortfall}. Batch work is paced from outside.",
            "Search vLLM's log for Slackwater, and see docs/plugin.md for what it supports. After "
            "a fault, restart vLLM.",
        )


def _check_signals(sample: EngineSample, report: Report) -> None:
    signals = {
        "KV cache use": sample.kv_tokens is not None,
        "step counts": sample.steps is not None,
    }
    present = ", ".join(["queue lengths", *(name for name, has in signals.items() if has)])
    report.add(
        Level.OK,
        f"/metrics shows {present}. Now {sample.running} requests run and {sample.waiting} wait.",
    )
    if sample.steps is None:
        missing = ", ".join(name for name, has in signals.items() if not has)
        report.add(Level.NOTE, f"/metrics lacks {missing}.", "A newer vLLM reports more.")


def _check_cache(sample: EngineSample, report: Report) -> None:
    if sample.block_size is None:
        report.add(Level.NOTE, "/metrics does not say whether prefix caching is on.")
        return
    report.observed["enable_prefix_caching"] = sample.prefix_caching
    if sample.kv_tokens is None:
        report.add(Level.OK, "This model keeps no KV cache, so prefix caching does not apply.")
    elif sample.prefix_caching:
        report.add(
            Level.OK,
            f"Prefix caching is on: {sample.kv_tokens:,} tokens, in blocks of {sample.block_size}.",
        )
    elif report.has_plugin:
        report.add(Level.OK, "Prefix caching is off, and the plugin does not need it.")
    else:
        report.add(
            Level.NOTE,
            "Prefix caching is off, so a request that was closed computes its prompt again.",
            "Start vLLM with --enable-prefix-caching.",
        )
