from dataclasses import dataclass, replace
from functools import partial
from statistics import mean

from app.backends.pacing import PacingStatus
from bench.engine import H100
from bench.virtual import Governed

SMALL_GPU = replace(H100, max_sequences=64, decode_sequence_seconds=80e-6)
# The limiter has to keep the bound by itself, before any measurement corrects it.
Limited = partial(Governed, control_windows=False)


@dataclass
class Moment:
    at: float
    status: PacingStatus
    running: int
    waiting: int
    kv_usage: float


class Moments(list):
    def between(self, start, end):
        return [moment for moment in self if start <= moment.at < end]

    def mean_open(self, start, end):
        return mean(moment.status.open_sequences for moment in self.between(start, end))


def watch(world, sender, every=0.25):
    moments = Moments()

    def look():
        gauges, status = world.engine.counters, sender.governor.status()
        moments.append(
            Moment(world.clock.now, status, gauges.running, gauges.waiting, gauges.kv_usage)
        )
        world.clock.after(every, look)

    world.clock.after(every, look)
    return moments
