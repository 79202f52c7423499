"""The estimate and the allowance, on chats whose true slowdown is known."""

import random
from math import sin

import pytest

from app.experiment.blocks import Block, Bounds, Timed, TimedBy
from app.experiment.slowdown import measure
from tests.support.history import blocks
from workers.experiment.allowance import Allowance


def test_blocks_of_every_length_agree_on_their_control_windows():
    seen = set()
    for number in range(1, 100):
        longest = Block.after(number * 32 * 8, 8, 32, 1, 1)
        seen.add(longest.control)
        for windows in (2, 4, 8, 16):
            start = longest.control_from // (8 * windows) * 8 * windows
            assert Block.after(start, 8, windows, 1, 1).control_from == longest.control_from
    assert len(seen) > 28


def test_chats_at_the_edges_of_a_window_are_left_out():
    block = Block.after(0, 8, 2, settle_s=3, guard_s=1)
    assert [at for at in range(-4, 22) if block.counts(at)] == [3, 4, 5, 6, 11, 12, 13, 14]


@pytest.mark.parametrize(("cost", "verdict"), [(1.1, "within"), (1.25, "unclear"), (1.5, "beyond")])
def test_a_known_cost_is_measured(cost, verdict):
    found = measure(blocks(12, cost))
    assert (found.verdict, len(found.figures())) == (verdict, 4)
    for interval in found.figures().values():
        assert cost / 1.08 < interval.low <= interval.ratio <= interval.high < 1.08 * cost
        assert interval.ratio == pytest.approx(cost, rel=0.02)
    assert found.tpot_p50.control_seconds == pytest.approx(0.01, rel=0.03)


def test_what_too_few_chats_or_windows_cannot_show_is_null():
    assert not measure([]).figures() and not measure(blocks(4, 1.1, chats=100)).figures()
    found = measure(blocks(12, 1.0, chats=3))
    assert (set(found.figures()), found.verdict) == ({"ttft_p50", "tpot_p50"}, "unclear")
    assert 1.3 < found.growth_needed() < 2.5


@pytest.mark.parametrize(("cost", "verdict"), [(1.1, "within"), (1.25, "unclear"), (1.5, "beyond")])
def test_ttft_from_metrics_is_given_only_as_a_median_that_may_be_beyond_the_bound(cost, verdict):
    made = blocks(12, cost)
    for block, harmless in zip(made, blocks(12, 1.0), strict=True):
        block.clock, block.chats["tpot"] = TimedBy.METRICS, harmless.chats["tpot"]
    found = measure(made)
    assert (found.verdict, found.ttft_p95) == (verdict, None)
    assert (found.ttft_p50 is None) == (verdict == "within")
    assert measure(made + blocks(12, 1.0, start=made[-1].end)).ttft_p50.high < 1.1


def test_an_absolute_bound_is_a_ratio_to_the_control_s_tail():
    made = blocks(12, 1.5)
    for block in made:
        block.bounds = Bounds(None, ttft_seconds=0.13)
    found = measure(made)
    assert [figure.bound for figure in found.bounded()] == [pytest.approx(0.13 / 0.109, rel=0.03)]
    assert found.verdict == "beyond"


def run_without_a_cost(seed, seconds=900):
    """Chat comes in bursts that slow each other, on an engine whose speed drifts."""
    rng, chats = random.Random(seed), []
    start = at = 1_000_000 * (1 + seed)
    phase, period = rng.uniform(0, 7), rng.uniform(20, 200)
    while (at := at + rng.expovariate(1 / 4)) < start + seconds:
        size = int(rng.paretovariate(1.5) * 2)
        speed = (1 + 0.3 * sin(phase + at / period)) * (1 + 0.05 * min(size, 40))
        for _ in range(min(size, 40)):
            chats.append(Timed(at + rng.uniform(0, 2), "tpot", speed * rng.lognormvariate(-4, 0.1)))
    allowance, made, at = Allowance(1.0, 0.0, []), [], start
    while (block := Block.after(at, 8, min(allowance.windows(), 8), 1, 1)).end < start + seconds:
        block.bounds, at = Bounds(1.25), block.end
        for chat in chats:
            if block.start <= chat.arrived_at < at:
                block.add(chat)
        allowance.add(at, block)
        made.append(block)
    return measure(made), allowance.value


@pytest.mark.slow
@pytest.mark.simulation
def test_with_no_cost_the_interval_covers_one_and_the_allowance_does_not_decay():
    found, allowances = zip(*map(run_without_a_cost, range(200)), strict=True)
    for figure in ("tpot_p50", "tpot_p95"):
        ratios = [ratio for run in found if (ratio := run.figures().get(figure))]
        assert len(ratios) >= 100
        assert sum(interval.low <= 1 <= interval.high for interval in ratios) >= 0.9 * len(ratios)
    assert sum(allowances) / 200 > 0.98 and sorted(allowances)[5] == 1


def allowance_after(count, cost_at, value=1.0, saturated=True):
    allowance, at = Allowance(value, 0.0, []), 0
    for number in range(count):
        block = blocks(1, cost_at(allowance.value) * (1 + number % 3 / 200), start=at)[0]
        block.saturated, at = saturated, block.end
        allowance.add(at, block)
    return allowance.value


def test_the_allowance_settles_where_the_cost_is_just_within_the_bound():
    assert 0.25 < allowance_after(40, lambda value: 1 + 0.6 * value) < 0.25 / 0.6
    assert 1.25 < allowance_after(60, lambda value: 1 + 0.12 * value) <= 2
    assert allowance_after(60, lambda value: 1.0, value=0.02) >= 1


def test_a_cost_that_hardly_falls_with_the_allowance_is_mended_in_a_few_cuts():
    assert allowance_after(30, lambda value: 1.32 if value > 0.15 else 1.24) <= 0.15


def test_a_trickle_of_work_earns_no_allowance():
    assert allowance_after(30, lambda value: 1.0, saturated=False) == 1
