"""Runs the workload that a contract names, under each of some contracts, simulated or for real."""

import math
import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any

from app.backends.costs import learned_costs
from app.backends.engines import ENGINES
from app.contract.document import EVERY_BACKEND, Contract, Declaration, Workload
from app.contract.parsing import to_yaml
from app.contract.reports import Figures
from bench.arms import Arm, arms_of
from bench.engine import CPU, H100, Profile
from bench.live import Plan, compare
from bench.live.server import connected
from bench.results import Run, slowdown
from bench.virtual import Governed, NoBatch, full_rate, simulate
from bench.workloads import BatchShape, ChatRequest

# Sizes that nobody has declared are those of the built-in engine that is nearer in speed.
_CPU_LIKE_PREFILL_SECONDS = math.sqrt(CPU.prefill_token_seconds * H100.prefill_token_seconds)
# In the time that one chat takes alone.
_WARM_UP_CHATS = 20
_USUAL_SEQUENCES = 128
_LEAST_REAL_CHATS, _LEAST_REAL_SECONDS = 400, 60.0
_LONGEST_WARM_UP_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class Trial:
    """The chats and the batch of a workload, paced for one engine."""

    chats: list[ChatRequest]
    batch: BatchShape
    seconds: float

    @classmethod
    def of(cls, workload: Workload, chat_seconds: float, start: float = 0.0) -> "Trial":
        """`chat_seconds` is how long one chat takes on the idle engine."""
        # Poisson arrivals at this rate leave it idle for 1 - chat_load of the time.
        rate = -math.log1p(-workload.chat_load) / chat_seconds
        rng = random.Random(0)
        gaps = (rng.expovariate(rate) for _ in range(workload.chats))
        sizes = workload.chat_prompt_tokens, workload.chat_output_tokens
        chats = [ChatRequest(start + at, *sizes) for at in accumulate(gaps)]
        prompt, output = workload.batch_prompt_tokens, workload.batch_output_tokens
        batch = BatchShape(lambda rng: (prompt, round(output * rng.uniform(0.5, 1.5))))
        return cls(chats, batch, chats[-1].at + chat_seconds)


def simulated_profile(declared: Declaration, learned: dict[str, Any] | None) -> Profile:
    """The backend as far as it has been measured and declared. An H100 where it has not."""
    profile = H100
    if costs := learned_costs(learned):
        profile = replace(
            CPU if costs.prompt > _CPU_LIKE_PREFILL_SECONDS else H100,
            step_seconds=costs.step,
            prefill_token_seconds=costs.prompt,
            decode_sequence_seconds=costs.output,
            context_token_seconds=0.0,
        )
    slots = declared.max_num_seqs or (learned or {}).get("slots") or profile.max_sequences
    return replace(
        profile,
        max_sequences=slots,
        max_step_tokens=declared.max_num_batched_tokens or profile.max_step_tokens,
        prefix_caching=declared.enable_prefix_caching is not False,
        priority_scheduling=declared.assumed_engine == "vllm"
        and declared.scheduling_policy != "fcfs",
    )


def run_simulated(
    contracts: Sequence[Contract], backend: str, learned: dict[str, Any] | None
) -> list[Figures]:
    """The first contract's workload and declared engine are those of every run."""
    workload, declared = contracts[0].evidence.workload, contracts[0].declaration(backend)
    profile = simulated_profile(declared, learned)
    _check_fits(workload, profile)
    chat_seconds = _chat_seconds(profile, workload)
    start = _WARM_UP_CHATS * chat_seconds
    trial = Trial.of(workload, chat_seconds, start)
    alone = simulate(profile, trial.chats, NoBatch(), trial.seconds)
    most = full_rate(profile, trial.batch, _batch_seconds(profile, workload))
    figures = []
    for contract in contracts:
        sender = Governed(
            trial.batch,
            contract.governor_policy(backend, ENGINES[declared.assumed_engine]),
            gateway=workload.gateway,
            metrics=declared.assumed_engine == "vllm",
            control_windows=False,
        )
        run = simulate(profile, trial.chats, sender, trial.seconds)
        figures.append(_figures(run.between(start, trial.seconds), alone, most))
    return figures


async def run_real(
    contracts: Sequence[Contract], backend: str, url: str, say: Callable[[str], None]
) -> list[Figures]:
    """Each contract runs in a private service, with the control windows of `prove`."""
    workload = contracts[0].evidence.workload
    chat = ChatRequest(0.0, workload.chat_prompt_tokens, workload.chat_output_tokens)
    async with connected(url) as server:
        timings = [await server.chat(chat, salt) for salt in range(3)]
    chat_seconds = median(t.ttft + (t.tpot or 0) * (chat.output_tokens - 1) for t in timings)
    # About a quarter of the chats count in each arm, and an interval takes some pairs of windows.
    seconds_each = Trial.of(workload, chat_seconds).seconds / workload.chats
    least = math.ceil(_LEAST_REAL_SECONDS / seconds_each)
    longer = workload.model_copy(
        update={"chats": max(2 * workload.chats, _LEAST_REAL_CHATS, least)}
    )
    trial = Trial.of(longer, chat_seconds)
    flood = 2 * (contracts[0].declaration(backend).max_num_seqs or _USUAL_SEQUENCES)
    arms = arms_of(["gateway" if workload.gateway else "slackwater"], [], flood)[1:]
    # Two runs that are paced alike would differ only by chance, so one stands for both.
    pacings = [_pacing_text(contract, backend) for contract in contracts]
    say(f"This takes about {math.ceil((len(set(pacings)) + 1) * trial.seconds / 60)} min.")
    by_pacing, runs = dict[str, Figures](), dict[Arm, Run]()
    for pacing in dict.fromkeys(pacings):
        with tempfile.TemporaryDirectory(prefix="slackwater-validate-") as scratch:
            (path := Path(scratch, "contract.yaml")).write_text(pacing, encoding="utf-8")
            warm_up = min(trial.seconds / 5, _LONGEST_WARM_UP_SECONDS)
            plan = Plan(trial.chats, trial.batch, trial.seconds, warm_up, contract=path, tail=0.25)
            runs = await compare(url, arms, plan, say, runs)
        by_pacing[pacing] = _figures(runs.pop(arms[1]), Run(), runs[arms[0]].batch_rate)
    return [by_pacing[pacing] for pacing in pacings]


def _pacing_text(contract: Contract, backend: str) -> str:
    """The parts that decide what chat feels. The rest may name backends that are absent."""
    declared = {EVERY_BACKEND: contract.declaration(backend)}
    return to_yaml(Contract(bound=contract.bound, prefill=contract.prefill, backends=declared))


def _figures(run: Run, alone: Run, most: float) -> Figures:
    """`most` is the batch tokens a second with no chat and no governor."""
    if not most:
        raise ValueError("The run was too short to finish a batch request: raise workload.chats.")
    figures: dict[str, float | None] = {"harvest": run.batch_rate / most}
    for metric in ("ttft", "tpot"):
        tail = run.slowdown.figures().get(f"{metric}_p95") if run.slowdown else None
        seconds = tail.ratio * tail.control_seconds if tail else run.latency(metric, 95)
        figures[f"{metric}_p95_seconds"] = seconds
        for rank in (50, 95):
            figures[f"{metric}_p{rank}_ratio"] = slowdown(run, alone, metric, rank)
    if None in figures.values():
        raise ValueError("Too few chats were timed in control windows: raise workload.chats.")
    return Figures.model_validate(figures)


def _check_fits(workload: Workload, profile: Profile) -> None:
    longest = max(
        workload.chat_prompt_tokens + workload.chat_output_tokens,
        workload.batch_prompt_tokens + 2 * workload.batch_output_tokens,
    )
    if longest > profile.kv_tokens // 2:
        raise ValueError(
            f"evidence.workload has requests of up to {longest:,} tokens, and the simulated "
            f"engine takes {profile.kv_tokens // 2:,}."
        )


def _chat_seconds(profile: Profile, workload: Workload) -> float:
    prompt = workload.chat_prompt_tokens
    decoding = workload.chat_output_tokens * profile.duration(0, 1, prompt)
    return profile.arrival_seconds + profile.duration(prompt, 0, 0) + decoding


def _batch_seconds(profile: Profile, workload: Workload) -> float:
    """Long enough for a full engine to finish its requests several times over."""
    prompt, output = workload.batch_prompt_tokens, workload.batch_output_tokens
    held = min(profile.max_sequences, profile.kv_tokens // (prompt + output))
    prefill = held * prompt * profile.prefill_token_seconds
    return 8 * (prefill + output * profile.duration(0, held, held * prompt))
