"""The pure forecast, on engines that do one unit of work a second."""

import pytest

from app.contract.document import Contract, QueueClass
from app.forecast.capacity import HOUR, Capacity, Engines, Observation, Week, learn_week, surprise
from app.forecast.plan import DEBT_LIMIT_SECONDS, Pool, plan
from app.forecast.schemas import Cause
from app.forecast.shares import QueuedJob, play

DAY = 24 * HOUR
STEADY = Week([1.0] * 168, spread=0.1, answer_work=1)


def job(work, due_at=DAY, tenant="a", queue_class="batch", **more):
    return QueuedJob(0, (queue_class, tenant), work, due_at, due_at, **more)


def planned(*jobs, holds=(), contract=None, **more):
    capacity = Capacity([Engines(STEADY, holds=holds)], 0)
    found = plan(Pool(capacity, contract or Contract(), jobs, **more))
    return [found[each] for each in jobs]


def positions(*jobs, debts=None):
    played = play(jobs, set(), debts or {}, Contract(), 0)
    return [round(played[each]) for each in jobs]


def test_the_queue_is_played_by_the_shares_of_classes_tenants_and_batches():
    assert positions(job(100), job(300), job(150, tenant="b")) == [350, 550, 300]
    assert positions(job(900), job(25, queue_class="background")) == [925, 500]
    assert positions(job(100, HOUR), job(1000, 4 * HOUR)) == [125, 1100]
    assert positions(job(100), job(100, tenant="b"), debts={("batch", "a"): 60}) == [200, 140]
    assert positions(job(10, admitted=False), job(100)) == [110, 100]


def test_a_tight_batch_borrows_from_one_with_slack_and_one_with_time_does_not():
    tight, long = planned(job(130, 182), job(DAY, 7 * DAY, "b"))
    assert (tight.urgent, long.urgent) == (True, False)
    assert tight.ends.expected_at == pytest.approx(130 / 0.9)
    assert tight.ends.outlook(182, 0) == "on_time"
    easy, _ = planned(job(130, HOUR), job(DAY, 7 * DAY, "b"))
    assert (easy.urgent, easy.ends.expected_at) == (False, pytest.approx(260))


def test_nothing_is_lent_by_work_that_needs_its_share_or_to_a_tenant_at_its_limit():
    wanting, lender = planned(job(1000, 1400), job(700, 1500, "b"))
    assert (wanting.urgent, wanting.ends.outlook(1400, 0)) == (False, "late")
    assert (wanting.ends.cause, wanting.late_work) == (Cause.QUEUE, pytest.approx(300))
    assert lender.ends.outlook(1500, 0) == "on_time"
    debts = {("batch", "a"): DEBT_LIMIT_SECONDS - 100}
    assert not planned(job(130, 182), job(DAY, 7 * DAY, "b"), debts=debts)[0].urgent


def test_a_batch_that_cannot_make_it_does_not_drag_down_its_neighbour():
    hopeless, possible = planned(job(5000, 1000), job(1500, 2000))
    assert (hopeless.urgent, hopeless.ends.cause) == (False, Cause.SIZE)
    assert (possible.urgent, possible.ends.outlook(2000, 0)) == (True, "on_time")


def test_an_urgent_batch_that_will_just_miss_is_not_dropped_near_its_end():
    long = job(DAY, 7 * DAY, "b")
    assert planned(job(20, 10, was_urgent=True, done=100), long)[0].urgent
    assert not planned(job(200, 10, was_urgent=True, done=100), long)[0].urgent


def test_a_class_that_goes_by_arrival_is_not_reordered():
    contract = Contract(classes={"batch": QueueClass(priority=10, order="fcfs")})
    _, second = planned(job(1000), job(100, 200), contract=contract)
    assert (second.urgent, second.ends.expected_at) == (False, pytest.approx(1100))


def test_a_hold_of_the_timetable_is_waited_out_and_named():
    [seen] = planned(job(HOUR, 2 * HOUR), holds=[(1800, 5 * HOUR)])
    assert (seen.ends.expected_at, seen.ends.cause) == (pytest.approx(5.5 * HOUR), Cause.TIMETABLE)


def test_an_hour_without_batch_work_counts_as_one_with_as_much_chat():
    def period(hour, chats, rate=None):
        work = (rate or 0) * HOUR
        return Observation(hour * HOUR, HOUR, HOUR if rate else 0, work, 0, work / 100, chats)

    week = learn_week([period(2, 0, 100), period(12, 5, 20), period(3, 0), period(13, 6)])
    assert [week.rates[hour] for hour in (3, 13, 24 + 13, 7)] == pytest.approx([100, 20, 20, 60])
    assert learn_week([period(3, 0)]) is None
    slow = surprise(week, [period(2, 0, 50)])
    capacity = Capacity([Engines(week, 2, slow)], 2 * HOUR)
    assert capacity.work_by(2 * HOUR + 60) == pytest.approx(2 * 50 * 60, rel=0.06)
