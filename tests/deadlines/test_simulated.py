"""The real order and the real forecast together, in virtual time."""

from itertools import pairwise

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from app.forecast.capacity import HOUR
from app.forecast.plan import DEBT_LIMIT_SECONDS
from bench.deadlines.simulation import Simulation
from bench.deadlines.week import score
from bench.deadlines.world import DAY, MONDAY, WEEK, Engine, Submission

PER_HOUR = 40
"""Requests."""
CLASSES = st.sampled_from(["batch", "background"])


def batch(tenant, queue_class, at, hours, seconds_left):
    at, requests = MONDAY + at, round(hours * PER_HOUR)
    return Submission(at, tenant, queue_class, requests, 1000, 250, at + seconds_left, at + WEEK)


def simulate(batches, days, deadlines=True):
    engine = Engine([0.0] * 96 * days, batches[0].request_cost * PER_HOUR / HOUR)
    return Simulation(engine, batches, deadlines).run(MONDAY + days * DAY)


def hours_served(runs, tenant, until=float("inf")):
    times = [at for run in runs if run.batch.tenant == tenant for at in run.answered_at]
    return sum(at <= MONDAY + until for at in times) / PER_HOUR


@pytest.mark.slow
@pytest.mark.simulation
@settings(derandomize=True, max_examples=4, deadline=None, phases=[Phase.explicit, Phase.generate])
@example(own_class="batch", others=["batch"], hours=2, margin=1.4)
@example(own_class="background", others=["batch"], hours=2, margin=1.4)
@given(CLASSES, st.lists(CLASSES, min_size=1, max_size=3), st.integers(2, 6), st.floats(1.2, 3))
def test_marking_everything_urgent_gains_at_most_the_limit_and_starves_nobody(
    own_class, others, hours, margin
):
    batches = [batch(str(n), name, 0, 200, WEEK) for n, name in enumerate(others)]
    for at in range(HOUR, 4 * DAY, hours * HOUR):
        batches.append(batch("pushy", own_class, at, hours, hours * HOUR * margin))
    runs, fair = simulate(batches, 4), simulate(batches, 4, deadlines=False)

    for until in range(DAY // 2, 4 * DAY + 1, DAY // 2):
        gain = hours_served(runs, "pushy", until) - hours_served(fair, "pushy", until)
        assert gain <= DEBT_LIMIT_SECONDS / HOUR + 1
    for run, equal in zip(runs[: len(others)], fair, strict=False):
        # A class whose debtor has its turn gives up the next nine, and its lenders then catch up.
        assert longest_wait(run) <= 10 * max(longest_wait(equal), 10 * HOUR / PER_HOUR)
        late, fairly = (sum(at > MONDAY + 2 * DAY for at in r.answered_at) for r in (run, equal))
        assert late >= 0.75 * fairly > 0


def longest_wait(run):
    return max(b - a for a, b in pairwise([MONDAY, *run.answered_at, MONDAY + 4 * DAY]))


@pytest.mark.parametrize(("own_class", "share"), [("batch", 0.5), ("background", 0.05)])
def test_what_was_borrowed_is_paid_back(own_class, share):
    batches = [batch("lender", "batch", 0, 99, WEEK), batch("borrower", own_class, 0, 99, WEEK)]
    runs = simulate([*batches, batch("borrower", own_class, 2 * HOUR, 2, 3 * HOUR)], 3)
    assert runs[2].met
    assert hours_served(runs, "borrower", 5 * HOUR) > 5 * share + 0.4
    assert hours_served(runs, "borrower") == pytest.approx(72 * share, abs=0.4)


@pytest.mark.slow
@pytest.mark.simulation
def test_a_week_meets_nearly_as_many_deadlines_as_perfect_knowledge_and_warns_of_the_rest():
    counts = score(seed=7, load=0.7, full_rate=50)
    assert counts["met"] >= 0.95 * counts["oracle"] > counts["equal_shares"]
    assert counts["first_range_held"] >= 0.8 * counts["batches"]
    assert counts["warned_early"] >= 0.9 * counts["late"] > 0
