"""One backend's history, as the overview draws it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from pydantic import BaseModel
from sqlalchemy import BigInteger, ColumnElement, func, literal_column, select
from sqlalchemy.orm import Session

from app.contract.models import ContractVersion
from app.history.models import Sample
from app.history.reading import Span, Sums, activities, sums_by
from app.history.reasons import ORDINARY, Kind, in_words, kind_of
from app.history.report import backend_impact
from app.history.schemas import Impact
from app.infra.db import now

_MOST_POINTS = 240
_SHORTEST_AXIS_SECONDS = 40
# This is for each kind, so that many back-offs do not push an outage out of the list.
_MOST_EVENTS = 50
# Back-offs that are this close together are one visit of chat.
_SAME_EPISODE_SECONDS = 3

_MEANS = {
    "ttft": ("ttft_sum", "ttft_count"),
    "tpot": ("tpot_sum", "tpot_count"),
    "open": ("open_seconds", "seconds"),
    "chats": ("chat_open_seconds", "seconds"),
}
_RATES = {"generated": "output_tokens", "read": "input_tokens"}


@dataclass
class Episode:
    """A time in which batch work was held back for one reason.

    Those within one period of history cannot be told apart, so `seconds` may be less than its span.
    """

    kind: Kind
    message: str
    start: float
    end: float
    seconds: float = 0.0
    pauses: float = 0.0


class ContractChange(BaseModel, from_attributes=True):
    version: int
    applied_at: float
    author: str
    reason: str
    restores: int | None


class Timeline(BaseModel):
    start: int
    width: int
    """Point `n` of each series is the mean of `width` seconds from `start + n * width`."""
    series: dict[str, list[float | None]]
    shares: dict[str, list[float]]
    """For the code of each of `impact.reasons`, its share of each point's time."""
    episodes: list[Episode]
    episodes_left_out: int
    changes: list[ContractChange]
    impact: Impact


def timeline(session: Session, backend: str, since: str) -> Timeline:
    span = Span.before(now(session), since)
    own = span.covers(Sample) & (Sample.backend == backend)
    start, width = _axis(span, session.scalar(select(func.min(Sample.start)).where(own)))
    count = math.ceil((span.end - start) / width)

    points = [Sums() for _ in range(count)]
    seconds: dict[str, list[float]] = defaultdict(lambda: [0.0] * count)
    # Spelled out, since PostgreSQL does not take two parameters for the same expression.
    period = Sample.start // literal_column(str(width), BigInteger)
    for (number, reason), sums in sums_by(session, own, period, Sample.reason):
        index = min(number - start // width, count - 1)
        points[index].update(sums)
        seconds[reason][index] += sums["seconds"]

    episodes, left_out = _episodes(session, own)
    recent = (ContractVersion.applied_at >= start) & (ContractVersion.version > 0)
    changes = select(ContractVersion).where(recent)
    changes = changes.order_by(ContractVersion.version.desc()).limit(_MOST_EVENTS)
    return Timeline(
        start=start,
        width=width,
        series={name: [_short(sums.ratio(*of)) for sums in points] for name, of in _MEANS.items()}
        | {name: _token_rates(points, figure) for name, figure in _RATES.items()},
        shares={reason: list(map(_share, spent, points)) for reason, spent in seconds.items()},
        episodes=episodes,
        episodes_left_out=left_out,
        changes=list(map(ContractChange.model_validate, session.scalars(changes))),
        impact=backend_impact(session, span, backend, activities(session, span, backend)[backend]),
    )


def _axis(span: Span, earliest: int | None) -> tuple[int, int]:
    """It begins where history does, so that a young service is not a sliver at the right."""
    shortest = max(_SHORTEST_AXIS_SECONDS, 12 * span.step)
    start = min(earliest or span.start, max(int(span.end - shortest), span.start))
    width = span.step * math.ceil((span.end - start) / span.step / _MOST_POINTS)
    return start // width * width, width


def _token_rates(points: list[Sums], figure: str) -> list[float | None]:
    """Tokens are counted when an answer ends, so they are spread back over the time that it ran."""
    rates: list[float | None] = [None] * len(points)
    for turnover in _turnovers(points):
        tokens = sum(points[index][figure] for index in turnover)
        watched = {index: points[index] for index in turnover if points[index]["seconds"]}
        busy = sum(point["open_seconds"] for point in watched.values())
        for index, point in watched.items():
            share = point["open_seconds"] / busy if busy else 1 / len(watched)
            rates[index] = _short(tokens * share / point["seconds"])
    return rates


def _turnovers(points: list[Sums]) -> Iterator[range]:
    """Runs of points in which as many answers ended as were open, or after which none was open.

    The time since the last answer is in none, since its rate is not known yet.
    """
    start, answers, answered_until = 0, 0.0, 0
    for end, point in enumerate(points, 1):
        answers += point["answers"]
        if point["input_tokens"] or point["output_tokens"]:
            answered_until = end
        if point["seconds"] and answers >= point["open_seconds"] / point["seconds"]:
            yield range(start, end)
            start, answers = end, 0.0
    yield range(start, answered_until)


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def _share(seconds: float, point: Sums) -> float:
    return seconds and round(seconds / point["seconds"], 3)


def _episodes(session: Session, own: ColumnElement[bool]) -> tuple[list[Episode], int]:
    """The latest of each kind, oldest first, and how many are left out."""
    began_at = func.coalesce(Sample.began_at, Sample.start)
    ended_at = func.coalesce(Sample.ended_at, Sample.start + Sample.step)
    query = select(Sample.reason, began_at, ended_at, Sample.seconds, Sample.pauses)
    query = query.where(own, Sample.reason.not_in(("", *ORDINARY)))
    latest: dict[str, Episode] = {}
    by_kind: dict[Kind, list[Episode]] = {kind: [] for kind in Kind}
    for reason, start, end, seconds, pauses in session.execute(query.order_by(began_at)):
        episode = latest.get(reason)
        if episode is None or start > episode.end + _SAME_EPISODE_SECONDS:
            episode = latest[reason] = Episode(kind_of(reason), in_words(reason), start, end)
            by_kind[episode.kind].append(episode)
        episode.end = max(episode.end, end)
        episode.seconds += seconds
        episode.pauses += pauses
    kept = [episode for found in by_kind.values() for episode in found[-_MOST_EVENTS:]]
    return sorted(kept, key=attrgetter("start")), sum(map(len, by_kind.values())) - len(kept)
