"""Pacing by a bare count of requests, as another engine or a router gives it."""

from dataclasses import replace

from app.backends.pacing import Reason, Sight
from app.contract.policy import Policy
from workers.governor.signals import Load
from workers.governor.work import Ending, Start, Work
from workers.pacing import Pacing


class Engine:
    """It has eight slots, and is read twenty times a second."""

    def __init__(self, lingers=0):
        self.governor, self.now, self.ours = Pacing(Policy()), 0.0, []
        self._lingers, self._leaving = lingers, []

    def run(self, seconds, chats=0, finishing=0, questions=0):
        """Returns the most of ours that were open."""
        most = 0
        for _ in range(int(seconds * 20)):
            self.now += 0.05
            self._leaving = [at for at in self._leaving if at > self.now]
            count = len(self.ours) + len(self._leaving) + chats + questions
            load = Load(count, max(0, count - 8), slots=8 if count > 8 else None)
            load = replace(load, own_questions=questions)
            self.governor.saw_metrics(self.now, None, self.now, load)
            for work in self.ours[:finishing]:
                self.ours.remove(work)
                self.governor.ended(self.now, work, Ending.DONE, 10, 10)
            for action in self.governor.decide(self.now, [Work(10) for _ in range(20)]):
                if isinstance(action, Start):
                    self.ours.append(action.work)
                else:
                    self.ours.remove(action.work)
                    self._leaving.append(self.now + self._lingers)
            most = max(most, len(self.ours))
        return most


def test_it_fills_all_but_a_slot_and_takes_its_own_turnover_for_no_chat():
    engine = Engine()
    engine.run(10, finishing=1)
    closed = engine.governor.status().pauses
    assert engine.run(5, finishing=1) == 7
    status = engine.governor.status()
    assert (status.reason, status.sight, status.pauses) == (Reason.ENGINE_FULL, Sight.LOAD, closed)


def test_a_chat_leaves_one_request_though_our_closed_ones_linger():
    engine = Engine(lingers=0.5)
    assert engine.run(5) >= 7
    engine.run(0.1, chats=1)
    assert engine.run(5, chats=1) == 1
    assert engine.governor.status().chat_sequences == 1


def test_work_goes_on_beside_a_chat_that_leaves_no_gap():
    assert 1 <= Engine().run(20, chats=1, finishing=1) < 4


def test_our_own_calls_to_tokenize_are_no_chat_to_a_router():
    engine = Engine()
    engine.run(5, questions=2)
    assert engine.governor.chat_gone
