"""Between sparse chats, prefill and decode take turns."""

from dataclasses import replace
from statistics import median

import pytest

from bench.engine import CPU, H100
from bench.results import worst_slowdown
from bench.virtual import Governed, NoBatch, simulate
from bench.workloads import LARGE_BATCH, SMALL_BATCH, chat_workload

pytestmark = pytest.mark.slow


def test_turns_win_more_than_shared_steps_and_hold_the_bound():
    chats = chat_workload("steady", 400, rate=0.2)
    turns, shared = (
        simulate(H100, chats, Governed(replace(LARGE_BATCH, resumable=resumable)), 400)
        for resumable in (True, False)
    )
    assert turns.batch_rate > 1.5 * shared.batch_rate
    assert worst_slowdown(turns, simulate(H100, chats, NoBatch(), 400)) <= 1.25


@pytest.mark.parametrize("kv_tokens", [H100.kv_tokens, 60_000])
def test_turns_pause_a_request_only_a_few_times(kv_tokens):
    sender = Governed(LARGE_BATCH)
    profile = replace(H100, kv_tokens=kv_tokens)
    run = simulate(profile, chat_workload("steady", 90, rate=0.4), sender, 90)
    assert 0 < sender.governor.status().pauses < 2 * len(run.finished)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_it_finds_out_whether_the_engine_schedules_ahead(asynchronous):
    sender = Governed(SMALL_BATCH)
    simulate(replace(CPU, asynchronous=asynchronous), chat_workload("light", 120), sender, 120)
    assert sender.governor._outside._observer.queue_delay.steps_ahead == (
        1.5 if asynchronous else 0.5
    )


def test_an_announced_chat_is_not_taken_to_be_as_small_as_our_slices():
    chats = [replace(chat, prompt_tokens=900) for chat in chat_workload("steady", 60, rate=0.3)]
    sender = Governed(LARGE_BATCH, gateway=True)
    simulate(H100, chats, sender, 60)
    assert median(sender.governor.learned()["chat_prompts"]) == pytest.approx(900, rel=0.15)
