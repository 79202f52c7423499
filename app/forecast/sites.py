"""From the database to the pure forecast: which engines share work, and how much there is."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy.orm import Session

from app.backends.addresses import is_chosen, names_of
from app.backends.costs import engine_seconds
from app.backends.models import Backend
from app.backends.repository import list_backends
from app.contract.document import Contract
from app.contract.timetable import holds_between
from app.forecast import repository
from app.forecast.capacity import (
    HORIZON_SECONDS,
    HOUR,
    WEEK_HOURS,
    Capacity,
    Engines,
    Week,
    arrivals,
    learn_week,
    surprise,
    work_of,
)
from app.forecast.plan import Pool, Prospect, plan
from app.forecast.schemas import Cause, Ends
from app.forecast.shares import QueuedJob, work_spread

# These stand in until an engine has answered a request. The rate is about that of one GPU.
_ASSUMED_PROMPT_TOKENS, _ASSUMED_ANSWER_TOKENS = 1024, 256
_ASSUMED_RATE = 20_000.0
_RECENT_SECONDS = 180


@dataclass(eq=False)
class Site:
    """Backends that are linked by the models that they serve, and so share one queue."""

    backends: list[Backend]
    answer_tokens: float = _ASSUMED_ANSWER_TOKENS
    engine_rate: float = _ASSUMED_RATE
    """The work a second of one engine in its best hour."""
    pool: Pool | None = None
    """That of the backends that are running, if their pace is known."""
    if_resumed: Capacity | None = None
    jobs: dict[QueuedJob, str] = field(default_factory=dict)
    """Each with its model."""
    stopped: dict[QueuedJob, Cause] = field(default_factory=dict)

    def add(
        self, job: QueuedJob, model: str, choice: str | None, stop: Cause | None = None
    ) -> None:
        able = [b for b in self.backends if model in (b.models or ()) and is_chosen(b.name, choice)]
        self.jobs[job], running = model, sum(map(_is_running, able))
        if stop:
            self.stopped[job] = stop
        elif not running:
            is_held = any(backend.held_by_operator or backend.draining for backend in able)
            self.stopped[job] = Cause.HELD if is_held else Cause.NO_BACKEND
        elif self.pool and not self.pool.capacity.mean_rate:
            self.stopped[job] = Cause.TIMETABLE
        else:
            job.reach = running / sum(map(_is_running, self.backends))

    def prospects(self) -> dict[QueuedJob, Prospect]:
        """A job that runs at a pace that is not known yet has none."""
        jobs = [job for job in self.jobs if job not in self.stopped]
        found = plan(replace(self.pool, jobs=jobs)) if self.pool and jobs else {}
        for job, cause in self.stopped.items():
            best = self.if_resumed
            earliest = (
                best.time_of(job.work / (1 + job.spread)) if best and best.mean_rate else None
            )
            found[job] = Prospect(Ends(earliest, None, None, cause), False, job.work)
        return found

    def output_of(self, requests: float, limit: float | None) -> float:
        """The tokens that some requests will generate, whose limits add up to `limit`."""
        return min(self.answer_tokens * requests, math.inf if limit is None else limit)


def read_sites(session: Session, contract: Contract, now: float) -> defaultdict[str, Site]:
    """By model. One that nothing is known to serve has a site without backends."""
    backends, lanes = list_backends(session), repository.open_lanes(session)
    history = repository.periods_by_source(session, 900, now - 2 * WEEK_HOURS * HOUR)
    recent = repository.periods_by_source(session, 60, now - _RECENT_SECONDS)
    sites: defaultdict[str, Site] = defaultdict(lambda: Site([]))
    for names, models in _linked(repository.group_models(session, backends), backends):
        site = Site([backend for backend in backends if _source(backend) in names])
        sites.update(dict.fromkeys(models, site))
        periods = [period for name in names for period in history[name]]
        prompt = math.fsum(period.input_tokens for period in periods)
        output = math.fsum(period.output_tokens for period in periods)
        if answers := math.fsum(period.answers for period in periods):
            site.answer_tokens = output / answers
        members = {name: [b for b in site.backends if _source(b) == name] for name in names}
        weeks = {name: learn_week(history[name]) or _from_costs(members[name]) for name in names}
        if not (known := next(filter(None, weeks.values()), None)):
            continue
        site.engine_rate = max(known.rates)
        running, every = [], []
        for name, replicas in members.items():
            week, named = weeks[name] or known, replicas[0].name if replicas else name
            holds = list(holds_between(contract, named, now, now + HORIZON_SECONDS))
            every.append(Engines(week, len(replicas) or 1, holds=holds))
            if count := sum(map(_is_running, replicas)):
                running.append(Engines(week, count, surprise(week, recent[name]), holds))
        site.if_resumed = Capacity(every, now)
        if running:
            under_way = {row.number: row for row in lanes if row.model in models}.values()
            done = sum(work_of(row.input_tokens, row.output_tokens) for row in under_way)
            token_work = work_of(prompt, output) / (prompt + output) if prompt + output else 1
            owed = repository.debts_on(session, site.backends)
            debts = {account: tokens * token_work for account, tokens in owed.items()}
            capacity = Capacity(running, now)
            site.pool = Pool(capacity, contract, [], debts, arrivals(periods, done, now))
    for row in lanes:
        site = sites[row.model or ""]
        stop = Cause.PAUSED if row.paused else Cause.CRASH_HOLD if row.held_at else None
        site.add(_job(row, site), row.model or "", row.backend, stop)
    return sites


def combined(by_model: Sequence[Ends]) -> Ends:
    """A batch with several models ends when the work for the last of them does."""
    last = max(by_model, key=lambda ends: ends.latest_at or math.inf)
    earliest = max(filter(None, (ends.earliest_at for ends in by_model)), default=None)
    expected = last.expected_at and max(ends.expected_at or 0 for ends in by_model)
    return last._replace(earliest_at=earliest, expected_at=expected)


def _job(row: Any, site: Site) -> QueuedJob:
    if row.answers and row.input_tokens:
        work = work_of(row.input_tokens, row.output_tokens) / row.answers * row.unfinished
    elif row.total:
        output = site.output_of(row.total, row.max_output_tokens)
        work = work_of(row.estimated_tokens, output) / row.total * row.unfinished
    else:
        output = row.estimated_tokens * _ASSUMED_ANSWER_TOKENS / _ASSUMED_PROMPT_TOKENS
        work = work_of(row.estimated_tokens, output)
    return QueuedJob(
        row.number,
        (row.queue_class, row.tenant),
        max(work, 1.0),
        row.due_at,
        row.deadline_at or row.due_at,
        spread=work_spread(row.answers),
        admitted=row.admitted,
        was_urgent=bool(row.urgent),
        done=work_of(row.input_tokens, row.output_tokens),
    )


def _source(backend: Backend) -> str:
    return names_of(backend.name)[1]


def _is_running(backend: Backend) -> bool:
    """Or it will be, once a hold of the timetable's is over."""
    return not (backend.held_by_operator or backend.leaving or backend.known_down)


def _linked(
    groups: dict[str, list[str]], backends: list[Backend]
) -> Iterator[tuple[list[str], set[str]]]:
    """The names and models of each set of sources that common models connect."""
    served = defaultdict(set, {name: set(models) for name, models in groups.items()})
    for backend in backends:
        served[_source(backend)].update(backend.models or ())
    left = sorted(served)
    while left:
        names, models = [left[0]], set(served[left.pop(0)])
        while joining := [name for name in left if served[name] & models]:
            names, left = names + joining, [name for name in left if name not in joining]
            models.update(*(served[name] for name in joining))
        yield names, models


def _from_costs(backends: Iterable[Backend]) -> Week | None:
    """A rough guess for engines that have run only chat. It takes them to be idle."""
    tokens = _ASSUMED_PROMPT_TOKENS, _ASSUMED_ANSWER_TOKENS
    seconds = next(filter(None, (engine_seconds(b.learned, *tokens) for b in backends)), None)
    work = work_of(*tokens)
    return Week([work / seconds] * WEEK_HOURS, spread=2.0, answer_work=work) if seconds else None
