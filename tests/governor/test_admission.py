"""Single decisions, on an engine whose costs are already known."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.backends.pacing import Reason
from app.contract.policy import Policy
from app.gateway.signals import ChatArrived, ChatEnded
from workers.governor.costs import CostFit
from workers.governor.signals import EngineSample
from workers.governor.work import MOST_RESTARTS, Close, Ending, Start, Work
from workers.pacing import Pacing

IDLE = EngineSample(0, 0, block_size=16, kv_tokens=400_000, prefix_caching=True)


class Bench:
    """Its engine has steps of 10 ms, and finishes nothing unless told to."""

    def __init__(self, policy=None, **sample):
        fit = CostFit()
        for prompt, output in [(0, 100), (5000, 100), (0, 2000)] * 100:
            fit.add(1 + 20e-6 * prompt + 100e-6 * output, 100, prompt, output)
        self.governor = Pacing(policy or Policy(), {"cost_sums": fit.sums.tolist()})
        self.sample = replace(IDLE, **sample)
        self.now, self.chat = 0.0, 0
        self.open, self.waiting, self.actions = [], [], []

    def run(self, seconds, *more):
        self.waiting += more
        for _ in range(round(seconds / 0.02)):
            self.tick()
        return self

    def answer(self, work, ending=Ending.DONE):
        self.governor.ended(self.now, work, ending, work.prompt_tokens, 100)
        self.open.remove(work)
        self.sample = replace(self.sample, first_tokens=self.sample.first_tokens + work.sequences)

    def warm(self):
        """It has answered enough at once to know what a request costs."""
        self.run(4).run(1, *(line() for _ in range(10)))
        for work in list(self.open):
            self.answer(work)
        return self

    def tick(self):
        self.now += 0.02
        running = sum(work.sequences for work in self.open) + self.chat
        self.governor.saw_metrics(
            self.now, replace(self.sample, running=running, steps=0), self.now
        )
        for action in self.governor.decide(self.now, list(self.waiting)):
            self.actions.append(action)
            if isinstance(action, Start):
                self.waiting.remove(action.work)
                self.open.append(action.work)
            else:
                self.open.remove(action.work)
                self.waiting.insert(0, action.work)


def line(prompt=64, **fields):
    return Work(prompt, **fields)


def test_beside_chat_a_long_prompt_lets_short_ones_pass_and_then_goes_in_alone():
    bench = Bench(Policy(passing_seconds=2)).warm()
    bench.chat = 6
    first, second, short = line(30_000), line(30_000), line()
    assert bench.run(1, first, second, short).open == [short]
    assert bench.governor.status().reason is Reason.LONG_PROMPT
    assert bench.run(15).open == [short, first]
    # It took 0.6 s, which is 3% of 20 s.
    assert bench.run(8).open == [short, first, second]


def test_a_prompt_is_not_long_if_it_is_cached_or_within_the_contracts_threshold():
    for policy, shared in ((Policy(), 29_900), (Policy(long_prompt_tokens=30_000), 0)):
        bench = Bench(policy).warm()
        bench.chat = 6
        assert bench.run(0.2, line(30_000, shared_tokens=shared)).open


def test_the_allowance_scales_what_is_open_beside_chat():
    def opened(allowance):
        bench = Bench(Policy(allowance=allowance)).warm()
        bench.chat = 6
        bench.sample = replace(bench.sample, first_tokens=bench.sample.first_tokens + 6)
        return len(bench.run(3, *(line() for _ in range(40))).open)

    assert opened(1.0) == pytest.approx(2 * opened(0.5), abs=2)
    assert opened(0.5) > 5


def test_a_line_of_many_sequences_takes_as_many_slots():
    bench = Bench(Policy(max_sequences=25)).run(4).run(5, *(line(sequences=10) for _ in range(5)))
    assert len(bench.open) == 2
    assert bench.governor.status().reason is Reason.ENGINE_FULL


def test_a_line_larger_than_the_engine_still_runs_alone():
    assert Bench(Policy(max_sequences=8)).run(4).run(1, line(sequences=100)).open


def test_one_lora_slot_stays_free():
    bench = Bench(max_adapters=3).run(4).run(2, *(line(adapter=name) for name in "abcab"))
    assert [work.adapter for work in bench.open] == ["a", "b", "a", "b"]
    assert bench.governor.status().reason is Reason.ADAPTER_RESERVE


@pytest.mark.parametrize("slots", [1, 2])
def test_an_adapter_gives_its_slot_to_a_chat_that_waits_for_one(slots):
    bench = Bench(max_adapters=slots).run(4).run(1, line(adapter="ours"))
    assert bench.open
    # vLLM names every adapter that has a request, whether it runs or waits.
    theirs = {f"chat {n}" for n in range(slots)}
    bench.sample = replace(bench.sample, waiting=1, deferred=1, adapters={"ours", *theirs})
    assert not bench.run(0.5).open
    bench.chat = slots
    bench.sample = replace(bench.sample, waiting=0, deferred=0, adapters=theirs)
    assert not bench.run(2).open


def test_one_that_does_not_fit_the_kv_cache_is_passed_but_not_for_ever():
    bench = Bench(Policy(passing_seconds=1), kv_usage=0.7).run(4).run(1, line())
    large, early, late = line(100_000), line(), line()
    bench.run(2, large, early).run(1, late)
    assert early in bench.open
    assert bench.waiting == [large, late]


def test_more_urgent_work_takes_over():
    bench = Bench(Policy(max_sequences=11)).run(4).run(2, *(line(precedence=20) for _ in range(10)))
    urgent = line(precedence=8)
    bench.waiting.append(urgent)
    for _ in range(50):
        bench.waiting.sort(key=lambda work: work.precedence)
        bench.tick()
    assert urgent in bench.open
    assert sum(isinstance(action, Close) for action in bench.actions) == 1


def test_the_gateways_word_closes_work_before_the_metrics_show_anything():
    bench = Bench().warm().run(3, *(line() for _ in range(100)))
    bench.governor.saw_chat(bench.now, ChatArrived("a", 100))
    closed = bench.governor.decide(bench.now, [])
    assert len(bench.open) == 100
    assert [action.work for action in closed] == bench.open[::-1][: len(closed)]
    assert len(closed) >= 80


def test_work_is_restarted_only_so_often():
    bench = Bench(Policy(max_sequences=4))
    works = [line() for _ in range(3)]
    bench.waiting += works
    for _ in range(MOST_RESTARTS + 2):
        bench.chat = 0
        bench.run(20)
        bench.chat = 4
        bench.run(1)
    assert [work.restarts for work in works] == [MOST_RESTARTS] * 3
    assert bench.open and bench.chat


lines = st.builds(
    line,
    prompt=st.integers(1, 50_000),
    sequences=st.sampled_from([1, 1, 1, 4]),
    closable=st.booleans(),
    precedence=st.sampled_from([8, 10, 20]),
)
events = st.one_of(lines, st.integers(0, 40), st.sampled_from([*Ending, "arrive", "leave"]))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(events, max_size=40))
def test_whatever_happens_actions_fit_the_state_and_all_work_ends(happenings):
    bench = Bench(Policy(max_sequences=32))
    for event in happenings:
        if isinstance(event, Work):
            bench.waiting.append(event)
        elif isinstance(event, int):
            bench.chat = event
        elif event == "arrive":
            bench.governor.saw_chat(bench.now, ChatArrived("a", 10))
        elif event == "leave":
            bench.governor.saw_chat(bench.now, ChatEnded("a", 1, None))
        elif bench.open:
            bench.answer(bench.open[-1], event)
        bench.run(0.1)
        assert bench.governor.status().open_sequences == sum(w.sequences for w in bench.open)
    bench.chat = 0
    while bench.open or bench.waiting:
        assert bench.now < 600
        if bench.run(0.1).open:
            bench.answer(bench.open[-1])
