"""Points in time, as RFC 3339 writes them."""

from datetime import UTC, datetime

from app.http.errors import InvalidRequest


def parse_future(text: str, now: float, *, param: str) -> float:
    """In Unix seconds."""
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        fault = "is not an RFC 3339 time"
    else:
        if moment.tzinfo and moment.timestamp() > now:
            return moment.timestamp()
        fault = "has passed" if moment.tzinfo else "names no time zone, and so is ambiguous"
    raise InvalidRequest(
        f"{param} is {text[:60]!r}, which {fault}. Give a time after the present, "
        f"which is {rfc3339(now)}, with `Z` or an offset such as `+01:00`.",
        param=param,
    )


def rfc3339(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%SZ}"
