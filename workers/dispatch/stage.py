"""What all the stages of one dispatcher work with."""

from collections.abc import Callable
from dataclasses import dataclass

from workers.dispatch.backlog import Backlog
from workers.dispatch.clock import Clock
from workers.dispatch.monitor import Monitor
from workers.dispatch.timing import Timing
from workers.experiment import Switchback


@dataclass(eq=False, kw_only=True)
class Stage:
    backlog: Backlog
    monitor: Monitor
    governor: Switchback
    timing: Timing
    clock: Clock
    on_change: Callable[[], None]  # This has the loop take its next step at once.
