"""Inflicting many faults at once, each on a thread of its own."""

import threading
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from random import Random

from tests.faults.aiming import Stuck
from tests.faults.catalogue import Fault

_OVERLAP = 7
_LONGEST_GAP_SECONDS = 1.0


@dataclass(eq=False)
class _Blow:
    fault: Fault
    random: Random
    aiming: bool = True
    over: bool = False


class Storm:
    def __init__(self, run, seed, deadline):
        self._run, self._seed, self._deadline = run, seed, deadline
        self._blows = []
        self._landed = []
        self._stuck = False

    def inflict(self, faults, count):
        """Returns when the last has struck. Each round has every kind once, in a new order."""
        random = Random(self._seed)
        for first in range(0, count, len(faults)):
            chosen = enumerate(random.sample(faults, len(faults))[: count - first], first)
            self._round([_Blow(fault, Random(f"{self._seed} fault {n}")) for n, fault in chosen])

    def _round(self, waiting):
        """It ends before the next, or quick faults would leave the others nothing to aim at."""
        while waiting and time.monotonic() < self._deadline and not self._stuck:
            if blow := next(filter(self._has_room_for, waiting), None):
                waiting.remove(blow)
                self._blows.append(blow)
                gap = blow.random.uniform(0, _LONGEST_GAP_SECONDS)
                threading.Thread(target=self._strike_and_heal, args=(blow,), daemon=True).start()
            time.sleep(gap if blow else 0.1)
        while any(blow.aiming for blow in self._blows):
            time.sleep(0.1)

    @property
    def landed(self):
        return len(self._landed)

    def wait_until_healed(self):
        """Returns how often each kind has landed."""
        while not all(blow.over for blow in self._blows):
            time.sleep(0.1)
        return Counter(self._landed)

    def _has_room_for(self, blow):
        fault, others = blow.fault, [other for other in self._blows if not other.over]
        return len(others) < _OVERLAP and not any(
            other.fault.uses & fault.uses
            or (other.aiming and fault.aims_at and other.fault.aims_at == fault.aims_at)
            for other in others
        )

    def _strike_and_heal(self, blow):
        name = blow.fault.name
        try:
            self._maybe_chat(Random(blow.random.random()))
            with closing(blow.fault.inflict(self._run, blow.random)) as course:
                hit = next(course)
                blow.aiming = False
                self._landed.append(name)
                self._run.say(f"{len(self._landed):3} {name} {hit or ''}")
                next(course, None)
        except Exception as error:
            self._stuck = True
            self._run.complain(f"{name} {error if isinstance(error, Stuck) else repr(error)}")
        finally:
            blow.aiming, blow.over = False, True

    def _maybe_chat(self, random):
        """So that faults also meet requests that were closed for chat."""
        if (busy := self._run.engines.busy()) and random.random() < 0.4:
            engine = random.choice(busy)
            for _ in range(3):
                threading.Thread(target=engine.chat, daemon=True).start()
