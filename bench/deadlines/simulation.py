"""The service's own order and forecast in virtual time, on an engine that runs one request at once.

The forecast is told only what the database would tell it: the history so far, the size of each
batch's prompts, and the answers that have come.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import cast

from app.contract.document import Contract
from app.forecast import capacity
from app.forecast.capacity import Capacity, Engines, Observation, Week, work_of
from app.forecast.plan import Pool, plan
from app.forecast.schemas import Ends
from app.forecast.shares import QueuedJob, work_spread
from app.ledger.ledger import Claim, OpenBatch
from bench.deadlines.world import DAY, MONDAY, QUARTER, WEEK, Engine, Submission
from workers.dispatch.backlog import Backlog
from workers.dispatch.queues import ClaimedRequest
from workers.engines.vllm.call import Call
from workers.governor.work import Work


@dataclass(eq=False)
class Run:
    """What became of one batch."""

    number: int
    batch: Submission
    answered_at: list[float] = field(default_factory=list)
    forecasts: list[tuple[float, Ends]] = field(default_factory=list)
    urgent: bool = False

    @property
    def left(self) -> int:
        return self.batch.requests - len(self.answered_at)

    @property
    def ended_at(self) -> float | None:
        return None if self.left else self.answered_at[-1]

    @property
    def met(self) -> bool:
        return self.ended_at is not None and self.ended_at <= self.batch.deadline

    def due_at(self, now: float) -> float:
        return self.batch.deadline if self.batch.deadline > now else self.batch.expires_at


class Simulation:
    def __init__(self, engine: Engine, batches: Sequence[Submission], deadlines: bool) -> None:
        """Without `deadlines`, tenants and their batches share equally, and nothing is forecast."""
        self.runs = [Run(number, batch) for number, batch in enumerate(batches)]
        self.backlog = Backlog(Contract())
        self._engine, self._deadlines = engine, deadlines
        self._coming, self._open = deque(self.runs), dict[str, Run]()
        self._history: list[Observation] = []
        self._week: Week | None = None
        self._request: ClaimedRequest | None = None
        self._work_left = 0.0

    def run(self, until: float) -> list[Run]:
        for quarter in range(int(until - MONDAY) // QUARTER):
            if quarter % 24 == 1:
                self._week = capacity.learn_week(self._history[-2 * WEEK // QUARTER :])
            self._history.append(self._quarter(quarter))
        return self.runs

    def _quarter(self, quarter: int) -> Observation:
        start = MONDAY + quarter * QUARTER
        now, end, rate = float(start), start + QUARTER, self._engine.rates[quarter]
        busy_s, answered = 0.0, []
        while now < end:
            self._refresh(now)
            until = min(end, self._coming[0].batch.at) if self._coming else end
            while rate and now < until and (self._request or self._start(now)):
                seconds = min(until - now, self._work_left / rate)
                now, busy_s = now + seconds, busy_s + seconds
                self._work_left -= seconds * rate
                if self._work_left < 1e-3:
                    answered.append(self._finish(now))
            now = until
        tokens = sum(b.prompt_tokens for b in answered), sum(b.output_tokens for b in answered)
        return Observation(
            start, QUARTER, busy_s, *tokens, len(answered), self._engine.chats[quarter]
        )

    def _refresh(self, now: float) -> None:
        while self._coming and self._coming[0].batch.at <= now:
            run = self._coming.popleft()
            self._open[str(run.number)] = run
        self._open = {k: r for k, r in self._open.items() if r.left and r.batch.expires_at > now}
        if not self._open:
            self.backlog.debts.tokens.clear()
        elif self._deadlines and self._week:
            self._forecast(now, self._week)
        batches = [
            OpenBatch(
                *(name, run.number, run.batch.tenant, run.batch.queue_class, "", {0: ""}, 0),
                seconds_left=run.due_at(now) - now if self._deadlines else DAY,
                seconds_to_deadline=run.batch.deadline - now if self._deadlines else DAY,
                urgent=run.urgent,
            )
            for name, run in self._open.items()
        ]
        if self._request in self.backlog.update(now, batches):
            self._request = None
        for name, queue in self.backlog.queues.items():
            if not queue.requests:
                self._claim(now, name)

    def _forecast(self, now: float, week: Week) -> None:
        history = self._history[-2 * WEEK // QUARTER :]
        holds = [hold for hold in self._engine.holds if hold[1] > now]
        surprise = capacity.surprise(week, history[-1:])
        supply = Capacity([Engines(week, 1, surprise, holds)], now)
        prompt, output, answers = (sum(column) for column in list(zip(*history, strict=True))[3:6])
        jobs = {}
        for run in self._open.values():
            batch, done = run.batch, len(run.answered_at)
            each = work_of(batch.prompt_tokens, batch.output_tokens if done else output / answers)
            account, due_at = (batch.queue_class, batch.tenant), run.due_at(now)
            job = QueuedJob(
                run.number, account, each * run.left, due_at, batch.deadline, work_spread(done)
            )
            job.was_urgent, job.done, jobs[job] = run.urgent, each * done, run
        scale = work_of(prompt, output) / (prompt + output)
        debts = {account: owed * scale for account, owed in self.backlog.debts.tokens.items()}
        arrivals = capacity.arrivals(history, sum(job.done for job in jobs), now)
        for job, seen in plan(
            Pool(supply, self.backlog.contract, [*jobs], debts, arrivals)
        ).items():
            jobs[job].urgent = seen.urgent
            jobs[job].forecasts.append((now, seen.ends))

    def _claim(self, now: float, name: str) -> None:
        request = self.backlog.queues[name].add_one(now, Claim(name, 0, 0, "", "", {}, 0, 0))
        request.call = cast(Call, SimpleNamespace(work=Work(self._open[name].batch.prompt_tokens)))

    def _start(self, now: float) -> bool:
        if request := next(self.backlog.ready(now), None):
            self.backlog.charge(now, request)
            self._request = request
            self._work_left = self._open[request.claim.batch_id].batch.request_cost
        return request is not None

    def _finish(self, now: float) -> Submission:
        request, self._request = self._request, None
        assert request
        run = self._open[name := request.claim.batch_id]
        run.answered_at.append(now)
        if run.left:
            self._claim(now, name)
        self.backlog.settle(now, request, run.batch.prompt_tokens, run.batch.output_tokens)
        request.queue.remove(request)
        return run.batch
