"""What is lost when a router is the only address of two replicas."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click

from bench.engine import CPU
from bench.processes import free_port, running
from bench.throughput.engines import watched_engines
from bench.throughput.inputs import chats
from bench.throughput.plan import Figure, Plan

# As on a GPU, a full step costs little more than an empty one, so every unused slot is a loss.
_PROFILE = replace(CPU, step_seconds=0.02, decode_sequence_seconds=3e-4, prefill_token_seconds=5e-5)
_ANSWER_TOKENS = 64


def router(plan: Plan) -> Iterator[Figure]:
    """A batch's rate behind `vllm-router`, against that with both replicas named."""
    if not (program := shutil.which("vllm-router")):
        click.echo("  Not measured: vllm-router is not on the PATH.", err=True)
        return
    source = chats(plan.scaled(1500), _ANSWER_TOKENS)
    path = source.write(plan.folder)

    def seconds(backends: Sequence[str]) -> float:
        with plan.service(backends) as service:
            return service.run(path, source).total

    for label, plugin, share in (("From outside", False, 0.5), ("With the plugin", True, 0.9)):
        with watched_engines(replace(_PROFILE, plugin=plugin), 2) as engines:
            named = seconds(engines.urls)
        with (
            watched_engines(replace(_PROFILE, plugin=plugin), 2) as engines,
            vllm_router(program, engines.urls, plan.folder) as url,
        ):
            routed = seconds([url])
        yield Figure(f"{label}, both named", source.lines / named, "requests/s")
        yield Figure(f"{label}, behind the router", named / routed, "times", at_least=share)


@contextmanager
def vllm_router(program: str, replicas: Sequence[str], folder: Path, *flags: str) -> Iterator[str]:
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [program, "--port", str(port), "--worker-urls", *replicas, "--log-level", "warning"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port()), *flags]
    with running(command, folder / "router.log", f"{url}/health"):
        yield url
