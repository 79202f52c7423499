"""When a file would end if it were submitted now, and what would meet a deadline in doubt."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from app.forecast.capacity import work_of
from app.forecast.schemas import Cause, Ends
from app.forecast.shares import Account, QueuedJob, work_spread
from app.forecast.sites import Site, combined
from app.http.durations import DAY
from app.http.moments import rfc3339
from app.inputs.check.sizing import ModelLoad

_STOPS = {
    Cause.HELD: "Ask an operator to release the backends that serve its model.",
    Cause.NO_BACKEND: "Ask an operator to start a backend that serves its model.",
    Cause.TIMETABLE: "Ask an operator to shorten the holds in the contract's timetable.",
}
_SHARES = (0.75, 0.5, 0.25, 0.1)
_LATER_DEADLINES = 3
_LAST_NUMBER = 2**62


@dataclass(frozen=True, slots=True)
class Trial:
    """A batch that is forecast behind the real queue, and never made."""

    sites: Mapping[str, Site]
    loads: Mapping[str, ModelLoad]
    account: Account
    deadline: float
    now: float
    share: float = 1.0
    """Of its requests."""

    def ends(self) -> Ends | None:
        """None if the pace of some model is not known."""
        real = {self.sites[model] for model in self.loads}
        copies = {s: replace(s, jobs=dict(s.jobs), stopped=dict(s.stopped)) for s in real}
        for model, load in self.loads.items():
            site, due_at = copies[self.sites[model]], self.deadline
            output = site.output_of(load.requests, load.max_output_tokens)
            size = max(work_of(load.input_tokens, output) * self.share, 1.0)
            job = QueuedJob(_LAST_NUMBER, self.account, size, due_at, due_at, work_spread(0))
            site.add(job, model, None)
        prospects = (item for site in copies.values() for item in site.prospects().items())
        found = [prospect.ends for job, prospect in prospects if job.number == _LAST_NUMBER]
        return combined(found) if len(found) == len(self.loads) else None

    def is_on_time(self) -> bool:
        ends = self.ends()
        return ends is not None and ends.outlook(self.deadline, self.now) == "on_time"


def remedies(trial: Trial, ends: Ends, classes: Sequence[str]) -> Iterator[str]:
    """Each change to the batch has been forecast. `classes` are the more urgent ones, in order."""
    if ends.latest_at:
        if deadline := _later_deadline(trial, ends.latest_at):
            days = math.ceil((deadline - trial.now) / DAY)
            window = f", with a completion window of {days}d" if days > 1 else ""
            yield f"Move the deadline to {rfc3339(deadline)} or later{window}."
        for name in reversed(classes):
            if replace(trial, account=(name, trial.account[1])).is_on_time():
                yield f"Use the class {name}."
                break
        requests = sum(load.requests for load in trial.loads.values())
        for share in _SHARES:
            if requests * share >= 1 and replace(trial, share=share).is_on_time():
                yield f"Send only {int(requests * share):,} of its {requests:,} requests."
                break
    yield _STOPS.get(ends.cause, "Ask an operator for more replicas of its model.")


def _later_deadline(trial: Trial, latest_at: float) -> float | None:
    """A later deadline gets a smaller share, and so has to be tried in its turn."""
    for _ in range(_LATER_DEADLINES):
        deadline = math.ceil((trial.now + 1.1 * (latest_at - trial.now)) / 60) * 60
        ends = replace(trial, deadline=deadline).ends()
        if deadline > trial.now + 30 * DAY or not (ends and ends.latest_at):
            break
        if (latest_at := ends.latest_at) <= deadline:
            return deadline
    return None
