"""Pacing by a bare count of requests, and by our own timings."""

from app.backends.pacing import Reason, Sight
from app.contract.policy import Policy
from workers.governor import Governor
from workers.governor.signals import Load
from workers.governor.timing_limiter import TimingLimiter
from workers.governor.work import Ending, Start, Work


class Engine:
    """It has eight slots, and is read twenty times a second."""

    def __init__(self, lingers=0):
        self.governor, self.now, self.ours = Governor(Policy()), 0.0, []
        self._lingers, self._leaving = lingers, []

    def run(self, seconds, chats=0, finishing=0):
        """Returns the most of ours that were open."""
        most = 0
        for _ in range(int(seconds * 20)):
            self.now += 0.05
            self._leaving = [at for at in self._leaving if at > self.now]
            count = len(self.ours) + len(self._leaving) + chats
            load = Load(count, max(0, count - 8), slots=8 if count > 8 else None)
            self.governor.saw_load(self.now, load, self.now)
            for work in self.ours[:finishing]:
                self.ours.remove(work)
                self.governor.ended(self.now, work, Ending.DONE, 10)
            waiting = [Work(10, streams=True) for _ in range(20)]
            for action in self.governor.decide(self.now, waiting):
                if isinstance(action, Start):
                    self.ours.append(action.work)
                else:
                    self.ours.remove(action.work)
                    self._leaving.append(self.now + self._lingers)
            most = max(most, len(self.ours))
        return most


def test_it_fills_all_but_a_slot_and_takes_its_own_turnover_for_no_chat():
    engine = Engine()
    assert engine.run(2) == 1
    engine.run(10, finishing=1)
    assert engine.run(10, finishing=1) == 7
    status = engine.governor.status()
    assert (status.sight, status.reason, status.pauses) == (Sight.LOAD, Reason.ENGINE_FULL, 0)


def test_a_chat_empties_the_engine_though_our_closed_requests_linger():
    engine = Engine(lingers=1.0)
    engine.run(10, finishing=1)
    assert engine.run(10, chats=1) == 0
    assert engine.run(10) == 1
    assert engine.run(30, finishing=1) == 7


def test_work_goes_on_beside_a_chat_that_leaves_no_gap():
    engine = Engine()
    assert (engine.run(25, chats=2), engine.run(10, chats=2)) == (0, 1)


def test_slow_tokens_leave_one_request_unless_they_break_an_absolute_bound():
    def lowest_limit(most_tpot):
        limiter, limits = TimingLimiter(), []
        for second in range(20):
            limiter.add(0.01 if second < 3 else 0.1, second, 1)
            limiter.update(second + 0.9, 1.25, most_tpot)
            limits.append(limiter.limit)
        return min(limits)

    assert (lowest_limit(None), lowest_limit(0.05)) == (1, 0)


def test_where_pauses_are_slow_to_work_few_chats_meet_a_request():
    engine, met = Engine(lingers=1.0), 0
    for _ in range(100):
        engine.run(1.5)
        met += bool(engine.ours)
        engine.run(1, chats=1)
    assert 5 < met < 20


def test_our_own_calls_to_tokenize_are_no_chat_to_a_router():
    def chats(own_questions):
        governor = Governor(Policy())
        governor.saw_load(1, Load(3, own_questions=own_questions, by_replica=(2, 1)), 1)
        governor.decide(1, [])
        return governor.status().chat_sequences

    assert (chats(3), chats(2)) == (0, 1)
