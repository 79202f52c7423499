"""Single decisions, on an engine whose costs are already known."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.backends.pacing import Reason
from app.contract.policy import Policy
from app.gateway.signals import ChatArrived, ChatEnded
from workers.governor import Governor
from workers.governor.signals import EngineSample
from workers.governor.tuning import TUNING
from workers.governor.work import Ending, Pause, Slice, Start, Work

KNOWN = {"format": 1, "costs": {"terms": [0.007, 20e-6, 100e-6, 0.0, 0.0]}}
IDLE = EngineSample(0, 0, block_size=16, kv_tokens=400_000, prefix_caching=True)


class Bench:
    """Answers every first token at once, and finishes nothing unless told to."""

    def __init__(self, policy=None, **sample):
        self.governor = Governor(policy or Policy(), KNOWN)
        self.sample = replace(IDLE, **sample)
        self.now, self.chat = 0.0, 0
        self.open, self.waiting, self.actions = [], [], []

    def run(self, seconds, *more):
        self.waiting += more
        for _ in range(round(seconds / 0.02)):
            self.tick()
        return self

    def tick(self):
        self.now += 0.02
        running = sum(work.sequences for work in self.open) + self.chat
        sample = replace(self.sample, running=running, steps=round(self.now / 0.01))
        self.governor.saw_metrics(self.now, sample, self.now)
        for action in self.governor.decide(self.now, list(self.waiting)):
            self.actions.append(action)
            if isinstance(action, Slice):
                self.governor.ended(self.now, action.work, Ending.DONE)
            elif isinstance(action, Start):
                self.waiting.remove(action.work)
                self.open.append(action.work)
                self.governor.saw_tokens(self.now, action.work, 1)
            else:
                self.open.remove(action.work)
                self.waiting.insert(0, action.work)


def line(prompt=64, **fields):
    return Work(prompt, **{"streams": True, "resumable": True, "sliceable": True, **fields})


def test_beside_chat_a_long_prompt_goes_in_rising_slices_of_whole_blocks():
    bench = Bench()
    bench.chat = 1
    *slices, last = bench.run(5, line(3000)).actions
    ends = [0, *(action.upto for action in slices)]
    assert isinstance(last, Start)
    assert all(end % 16 == 0 for end in ends)
    assert all(0 < b - a <= 300 for a, b in zip(ends, [*ends[1:], 3000], strict=True))


def test_no_slices_without_a_prefix_cache_or_below_the_contracts_threshold():
    for bench in (Bench(prefix_caching=False), Bench(Policy(long_prompt_tokens=3000))):
        bench.chat = 1
        assert [type(action) for action in bench.run(1, line(3000)).actions] == [Start]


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


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), max_size=40))
def test_every_count_returns_to_zero_whatever_happens_to_open_requests(events):
    works = [line(), line(3000), line(streams=False, resumable=False), line(resumable=False)]
    bench = Bench().run(4).run(0.2, *works)
    governor = bench.governor
    for number, event in events:
        work = works[number]
        if event == 0:
            work.streams = work.resumable = False
        elif event == 1:
            governor.saw_tokens(bench.now, work, 3)
        elif event == 2:
            bench.chat = 1 - bench.chat
        elif work in bench.open:
            governor.ended(bench.now, work, list(Ending)[event - 3])
            bench.open.remove(work)
            bench.waiting.append(work)
        bench.tick()
    for work in bench.open:
        governor.ended(bench.now, work, Ending.DROPPED)
    totals = vars(governor._running)
    assert not any(totals.pop("precedences").values())
    assert not any(totals.values())


def test_one_that_does_not_fit_is_passed_but_not_for_ever():
    bench = Bench(Policy(max_sequences=25, passing_seconds=1)).run(4)
    bench.run(1, *(line() for _ in range(10)))
    large, early, late = line(sequences=20), line(), line()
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
    assert sum(isinstance(action, Pause) for action in bench.actions) == 1


def test_the_gateways_word_pauses_work_before_the_metrics_show_anything():
    bench = Bench().run(4).run(3, *(line() for _ in range(100)))
    bench.governor.saw_chat(bench.now, ChatArrived("a", 100))
    paused = bench.governor.decide(bench.now, [])
    assert len(bench.open) == 100
    assert [action.work for action in paused] == bench.open[::-1][: len(paused)]
    assert len(paused) >= 80


def test_unresumable_work_is_restarted_only_so_often():
    bench = Bench(Policy(max_sequences=4))
    works = [line(resumable=False) for _ in range(3)]
    bench.waiting += works
    for _ in range(TUNING.most_restarts + 2):
        bench.chat = 0
        bench.run(3)
        bench.chat = 4
        bench.run(1)
    assert [work.restarts for work in works] == [TUNING.most_restarts] * 3
    assert len(bench.open) == 3
    assert bench.governor.status().wasted_tokens == 3 * TUNING.most_restarts


lines = st.builds(
    line,
    prompt=st.integers(1, 50_000),
    sequences=st.sampled_from([1, 1, 1, 4]),
    resumable=st.booleans(),
    sliceable=st.booleans(),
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
            bench.governor.ended(bench.now, bench.open.pop(), event)
        bench.run(0.1)
        assert bench.governor.status().open_sequences == sum(w.sequences for w in bench.open)
    bench.chat = 0
    while bench.open or bench.waiting:
        assert bench.now < 120
        if bench.run(0.1).open:
            bench.governor.ended(bench.now, bench.open.pop(), Ending.DONE)
