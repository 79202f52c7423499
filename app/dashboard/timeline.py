"""One backend's history, as the overview draws it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from pydantic import BaseModel
from sqlalchemy import BigInteger, func, literal_column, select
from sqlalchemy.orm import Session

from app.contract.models import ContractVersion
from app.dashboard.episodes import Episode, episodes
from app.history.models import Bucket, Sample
from app.history.percentiles import counts_by_backend
from app.history.reading import Span, Sums, sums_by
from app.history.reasons import Kind, in_words, kind_of
from app.history.report import Part, backend_impact
from app.history.schemas import Impact
from app.infra.db import now

_MOST_POINTS = 240
_SHORTEST_AXIS = 40
_MOST_CHANGES = 50

_SERIES: dict[str, Callable[[Sums], float | None]] = {
    "ttft": lambda sums: sums.ratio("ttft_sum", "ttft_count"),
    "tpot": lambda sums: sums.ratio("tpot_sum", "tpot_count"),
    "open": lambda sums: sums.ratio("open_seconds", "seconds"),
    "chats": lambda sums: sums.ratio("chat_open_seconds", "seconds"),
}
_RATES = {"generated": "output_tokens", "read": "input_tokens"}


class ReasonSeries(BaseModel):
    code: str
    kind: Kind
    message: str
    shares: list[float]


class ContractChange(BaseModel):
    version: int
    at: float
    author: str
    reason: str
    restores: int | None


class Timeline(BaseModel):
    start: int
    width: int
    """Point `n` of each series is the mean of `width` seconds from `start + n * width`."""
    series: dict[str, list[float | None]]
    reasons: list[ReasonSeries]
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
    by_reason: dict[str, dict[int, Sums]] = defaultdict(lambda: defaultdict(Sums))
    parts = []
    # Spelled out, since PostgreSQL does not take two parameters for the same expression.
    period = Sample.start // literal_column(str(width), BigInteger)
    for (number, reason, loaded), sums in sums_by(
        session, own, period, Sample.reason, Sample.loaded
    ):
        index = min(number - start // width, count - 1)
        points[index].update(sums)
        if reason:
            by_reason[reason][index].update(sums)
        parts.append(Part(reason, loaded, sums))

    counts = counts_by_backend(session, span.covers(Bucket) & (Bucket.backend == backend))
    listed, left_out = episodes(session, backend, span)
    return Timeline(
        start=start,
        width=width,
        series={name: [_short(of(one)) for one in points] for name, of in _SERIES.items()}
        | {name: _token_rates(points, figure) for name, figure in _RATES.items()},
        reasons=[_shares(reason, found, points) for reason, found in sorted(by_reason.items())],
        episodes=listed,
        episodes_left_out=left_out,
        changes=_changes(session, start),
        impact=backend_impact(session, span, backend, parts, counts[backend]),
    )


def _axis(span: Span, earliest: int | None) -> tuple[int, int]:
    """It begins where history does, so that a young service is not a sliver at the right."""
    shortest = max(_SHORTEST_AXIS, 12 * span.step)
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


def _shares(reason: str, found: dict[int, Sums], points: list[Sums]) -> ReasonSeries:
    shares = [
        round(found[index]["seconds"] / point["seconds"], 3) if index in found else 0.0
        for index, point in enumerate(points)
    ]
    return ReasonSeries(code=reason, kind=kind_of(reason), message=in_words(reason), shares=shares)


def _changes(session: Session, start: int) -> list[ContractChange]:
    recent = (ContractVersion.applied_at >= start) & (ContractVersion.version > 0)
    query = select(ContractVersion).where(recent).order_by(ContractVersion.version.desc())
    return [
        ContractChange(
            version=row.version,
            at=row.applied_at,
            author=row.author,
            reason=row.reason,
            restores=row.restores,
        )
        for row in session.scalars(query.limit(_MOST_CHANGES))
    ]
