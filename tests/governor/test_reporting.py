"""The governor acts on a suspicion of chat, but reports only chat that was there."""

from dataclasses import replace
from random import Random

import pytest

from app.backends.pacing import BECAUSE_OF_CHAT
from bench.engine import H100
from bench.virtual import Governed, World
from bench.workloads import SMALL_BATCH, chat_workload
from tests.governor.watching import watch


class Starved(Governed):
    """On a machine so overloaded that replies are read late, and closed requests run on."""

    def __init__(self, reply_seconds, abort_seconds):
        super().__init__(SMALL_BATCH, control_windows=False)
        self._reply_seconds, self._abort_seconds = reply_seconds, abort_seconds
        self._random, self._heard_at = Random(1), 0.0

    def start(self, world):
        abort = world.engine.abort
        world.engine.abort = lambda one: world.clock.after(self._abort_seconds, abort, one)
        super().start(world)

    def stepped(self, step):
        clock = self.world.clock
        if not step.finished:
            return
        late = self._reply_seconds if clock.now > 5 and self._random.random() < 0.02 else 0.002
        self._heard_at = max(self._heard_at + 1e-6, clock.now + late)
        clock.at(self._heard_at, self._hear, step)


@pytest.mark.parametrize(("reply_seconds", "abort_seconds"), [(0.1, 0.0), (0.3, 3.0)])
def test_an_overloaded_machine_is_not_reported_as_chat(reply_seconds, abort_seconds):
    sender = Starved(reply_seconds, abort_seconds)
    world = World(H100, [], sender, 15)
    seen = watch(world, sender, every=0.05)
    assert world.run().batch_tokens
    assert {look.status.chat_sequences for look in seen} == {0}
    assert {look.status.reason for look in seen}.isdisjoint(BECAUSE_OF_CHAT)


def test_real_chat_on_such_a_machine_is_reported():
    chats = [replace(chat, at=chat.at + 8) for chat in chat_workload("steady", 15)]
    sender = Starved(0.3, 0.0)
    world = World(H100, chats, sender, 23)
    seen = watch(world, sender)
    world.run()
    assert not any(look.status.chat_sequences for look in seen.between(0, 8))
    assert any(look.status.chat_sequences for look in seen.between(8, 15))
