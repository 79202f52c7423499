"""The times in which batch work was held back, as the overview lists them."""

from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from app.history.models import Sample
from app.history.reading import Span
from app.history.reasons import ORDINARY, Kind, in_words, kind_of

# This is for each kind, so that many back-offs do not push an outage out of the list.
_MOST = 50
# Back-offs that are this close together are one visit of chat.
_SAME_EPISODE_SECONDS = 3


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


def episodes(session: Session, backend: str, span: Span) -> tuple[list[Episode], int]:
    """The latest of each kind, oldest first, and how many are left out."""
    began_at = func.coalesce(Sample.began_at, Sample.start)
    ended_at = func.coalesce(Sample.ended_at, Sample.start + Sample.step)
    query = select(Sample.reason, began_at, ended_at, Sample.seconds, Sample.pauses).where(
        span.covers(Sample), Sample.backend == backend, Sample.reason.not_in(("", *ORDINARY))
    )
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
    kept = [one for found in by_kind.values() for one in found[-_MOST:]]
    return sorted(kept, key=lambda one: one.start), sum(map(len, by_kind.values())) - len(kept)
