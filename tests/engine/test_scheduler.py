from dataclasses import replace
from itertools import pairwise
from statistics import mean, pstdev

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.engine import CPU, H100, Engine, Sequence
from bench.engine.sequence import State

SMALL = replace(CPU, max_sequences=4, max_step_tokens=32, kv_tokens=128, block_size=4)


class Run:
    def __init__(self, profile, **changes):
        self.engine = Engine(replace(profile, arrival_seconds=0, **changes))
        self.counters = self.engine.counters
        self.now = 0.0

    def submit(self, *args, **kwargs):
        sequence = Sequence(*args, **kwargs)
        self.engine.submit(sequence, self.now)
        return sequence

    def step(self):
        self.now = self.engine.begin(self.now)
        return self.engine.finish()

    def drain(self):
        finished = []
        while self.engine.next_start(self.now) is not None:
            finished += self.step().finished
        return finished


def test_a_step_costs_its_prefill_its_decodes_and_their_context():
    run = Run(H100, noise=0)
    run.submit(1000, 5)
    first = run.step().ended_at
    host, mixing, attention = 1000, 300, 0.001 * 1000**2 / 2
    assert first == pytest.approx((6794 + 19.8 * 1000 + host + mixing + attention) * 1e-6)
    assert run.step().ended_at - first == pytest.approx((6794 + 22.6 + 0.0429 * 1001) * 1e-6)


@pytest.mark.parametrize(("asynchronous", "steps"), [(False, 1), (True, 2)])
def test_an_arrival_misses_the_step_that_is_already_scheduled(asynchronous, steps):
    run = Run(H100, asynchronous=asynchronous)
    run.submit(8, 20)
    run.step()
    late = run.submit(8, 2)
    assert [late in run.step().prefilled for _ in range(steps)][-1]
    assert late.generated == 1


def test_steps_are_noisy_and_repeatable():
    def times():
        run = Run(H100, context_token_seconds=0)
        run.submit(8, 400)
        ends = [run.step().ended_at for _ in range(400)]
        return [after - before for before, after in pairwise(ends)]

    assert times() == times()
    assert pstdev(times()) / mean(times()) == pytest.approx(H100.noise, rel=0.2)


@pytest.mark.parametrize("by_priority", [True, False])
def test_priority_orders_the_queue_and_displaces_nobody(by_priority):
    run = Run(CPU, max_sequences=1, priority_scheduling=by_priority)
    holder = run.submit(8, 20, priority=10)
    run.step()
    earlier, urgent = run.submit(8, 2, priority=10), run.submit(8, 2, priority=0)
    assert run.drain() == [holder, *([urgent, earlier] if by_priority else [earlier, urgent])]


def test_a_running_prefill_takes_the_budget_before_an_urgent_arrival():
    run = Run(CPU)
    long = run.submit(1500, 1, priority=10)
    run.step()
    urgent = run.submit(8, 1)
    assert run.step().prefilled == []
    assert (run.counters.waiting, run.counters.prompt_tokens, run.counters.steps) == (1, 0, 0)
    assert run.step().prefilled == [long, urgent]


def test_a_full_cache_preempts_the_least_urgent():
    run = Run(SMALL)
    batch, chat = run.submit(16, 80, priority=10), run.submit(16, 80)
    assert run.drain() == [chat, batch]
    assert (run.counters.preemptions, run.counters.first_tokens) == (1, 2)


def test_an_abort_leaves_its_full_blocks_for_a_resume():
    run, content = Run(CPU), (("request", None),)
    cut = run.submit(60, 100, content=content)
    for _ in range(10):
        run.step()
    run.engine.abort(cut)
    assert (cut.generated, run.counters.running, run.counters.kv_usage) == (10, 0, 0)
    resumed = run.submit(70, 90, content=content)
    run.drain()
    assert resumed.cached_tokens == 64
    assert (run.counters.prompt_tokens, run.counters.computed_prompt_tokens) == (130, 66)


def test_new_work_evicts_the_oldest_prefix_from_its_tail():
    run = Run(SMALL)
    for name in ("old", "recent", "new"):
        run.submit(48, 1, content=((name, None),))
        run.drain()
    old = run.submit(48, 1, content=(("old", None),))
    run.drain()
    assert old.cached_tokens == 128 - 2 * 48


submissions = st.tuples(
    st.integers(1, 60), st.integers(0, 60), st.integers(0, 2), st.integers(0, 3)
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(submissions, st.integers(0, 8), st.none() | st.integers(0, 20))))
def test_every_token_and_block_is_accounted_for(script):
    run, tokens = Run(SMALL), {}

    def step(aborted=None):
        run.now = run.engine.begin(run.now)
        if aborted:
            run.engine.abort(aborted)
        done = run.engine.finish()
        for sequence in (*done.decoded, *done.prefilled):
            tokens[sequence] += bool(sequence.output_tokens)
        assert 0 <= run.counters.kv_usage <= 1
        assert run.counters.running <= SMALL.max_sequences

    for (prompt, output, priority, name), steps, victim in script:
        tokens[run.submit(prompt, output, priority, (("system", 10), (name, 100)))] = 0
        for _ in range(steps):
            step()
        if victim is not None:
            step(list(tokens)[victim % len(tokens)])
    while run.engine.next_start(run.now) is not None:
        step()

    for sequence, count in tokens.items():
        assert sequence.generated == count
        assert sequence.state is State.ABORTED or count == sequence.output_tokens
    assert run.counters.generated_tokens == sum(tokens.values())
    assert (run.counters.running, run.counters.waiting, run.counters.kv_usage) == (0, 0, 0)
