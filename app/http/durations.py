"""Lengths of time, such as `24h`, `7d` or `1h30m`."""

import re

from app.http.errors import InvalidRequest

DAY = 86400
_UNITS = {"d": DAY, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile("".join(f"(?:([0-9]{{1,9}}){unit})?" for unit in _UNITS))


def parse_duration(text: str, *, param: str, most_days: int) -> int:
    """In seconds."""
    match = _DURATION.fullmatch(text)
    counts = match.groups("0") if match else ()
    seconds = sum(int(count) * unit for count, unit in zip(counts, _UNITS.values(), strict=False))
    if not 0 < seconds <= most_days * DAY:
        raise InvalidRequest(
            f"{param} is {text!r}. Give a time of up to {most_days} days, "
            "such as '24h', '7d' or '1h30m'.",
            param=param,
        )
    return seconds


def window_seconds(window: str) -> int:
    return parse_duration(window, param="completion_window", most_days=30)
