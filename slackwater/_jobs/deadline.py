"""From the ways in which people say when they need results, to one point in time."""

import math
import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import TypeAlias
from zoneinfo import ZoneInfo

from slackwater._shared.text import when

Deadline: TypeAlias = datetime | timedelta | str

_DURATION = re.compile(r"(?:(\d{1,9})d)?(?:(\d{1,9})h)?(?:(\d{1,9})m)?(?:(\d{1,9})s)?", re.ASCII)
_CLOCK = re.compile(
    r"(?:(?P<day>\d{4}-\d\d-\d\d)[T ])?(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?)"
    r"(?: ?(?P<offset>Z|[+-]\d\d:?\d\d)| (?P<zone>[a-z][\w/+-]{2,63}))?",
    re.ASCII | re.IGNORECASE,
)
_FORMS = "Write it as 09:00, '09:00 Europe/Berlin', 2030-01-31T09:00+01:00, or 8h from now."
_LONGEST_WINDOW = timedelta(days=30)
# A batch that misses its deadline goes on for this long, unless its owner chose the window.
_GRACE = timedelta(hours=24)


def resolve(deadline: Deadline, now: datetime | None = None) -> datetime:
    """A time of day means its next occurrence, in this machine's zone unless it names one."""
    now = now or datetime.now(UTC)
    if isinstance(deadline, str):
        deadline = _parse(deadline.strip(), now)
    elif isinstance(deadline, datetime) and deadline.utcoffset() is None:
        raise ValueError(
            f"The deadline {deadline} has no time zone, so it is ambiguous. If it is in this "
            "machine's zone, pass deadline.astimezone()."
        )
    if isinstance(deadline, datetime):
        deadline = timedelta(seconds=_only_instant(deadline) - now.timestamp())
    if not isinstance(deadline, timedelta):
        raise TypeError(f"A deadline is a datetime, a timedelta or a text, not {deadline!r:.80}.")
    if deadline >= _LONGEST_WINDOW:
        raise ValueError(f"The deadline must be less than {_LONGEST_WINDOW.days} days from now.")
    return now + max(deadline, -timedelta(seconds=now.timestamp()))


def as_sent(deadline: datetime) -> str:
    if deadline <= datetime.now(UTC):
        raise ValueError(f"The deadline, {when(deadline)}, has passed.")
    return deadline.isoformat(timespec="milliseconds")


def window_for(deadline: datetime | None, created_at: datetime | None = None) -> str:
    """The window of a batch whose owner chose none."""
    span = deadline - (created_at or datetime.now(UTC)) if deadline else timedelta()
    return f"{math.ceil(min(span + _GRACE, _LONGEST_WINDOW) / timedelta(hours=1))}h"


def _parse(text: str, now: datetime) -> datetime | timedelta:
    try:
        if text and (match := _DURATION.fullmatch(text)):
            days, hours, minutes, seconds = map(int, match.groups("0"))
            return timedelta(days, seconds, hours=hours, minutes=minutes)
        if match := _CLOCK.fullmatch(text):
            offset = (match["offset"] or "").upper()
            clock = time.fromisoformat(match["hour"].zfill(2) + match["rest"] + offset)
            zone = _zone(match["zone"]) if match["zone"] else clock.tzinfo
            if match["day"]:
                return datetime.combine(date.fromisoformat(match["day"]), clock, zone)
            today = datetime.combine(now.astimezone(zone).date(), clock, zone)
            return today if max(_instants(today)) > now.timestamp() else today + timedelta(days=1)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"The deadline {text!r:.80} cannot be read: {error}. {_FORMS}") from None
    raise ValueError(f"The deadline {text!r:.80} is not one point in time. {_FORMS}")


def _zone(name: str) -> tzinfo:
    try:
        # `EST` is a zone too, but one without summer time, which few of those who write it mean.
        if "/" in name or name.upper() == "UTC":
            return ZoneInfo(name if "/" in name else "UTC")
    except (KeyError, OSError):
        pass
    raise ValueError(f"{name} is not the full name of a time zone")


def _instants(wall: datetime) -> tuple[float, float]:
    """By the offsets before and after a change of the clocks. Far from one they are equal."""
    return wall.replace(fold=0).timestamp(), wall.replace(fold=1).timestamp()


def _only_instant(wall: datetime) -> float:
    before, after = _instants(wall)
    if before == after or (wall.fold and before < after):
        return after
    fault = "comes twice, as the clocks go back" if before < after else "is skipped by the clocks"
    first, second = (datetime.fromtimestamp(at, UTC) for at in sorted([before, after]))
    raise ValueError(
        f"The deadline {wall:%Y-%m-%d %H:%M} {fault} for daylight saving time. "
        f"Write {first:%Y-%m-%dT%H:%MZ} or {second:%Y-%m-%dT%H:%MZ}."
    )
