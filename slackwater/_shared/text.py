"""Words for people. What came from a file or a backend is made harmless to a terminal first."""

import time
from datetime import datetime

from slackwater._shared.results.status import Forecast, Status


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))


def local_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def when(moment: datetime) -> str:
    return f"{moment.astimezone():%a %Y-%m-%d %H:%M:%S %Z}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def time_left(forecast: Forecast) -> str:
    """Such as `2h10m to 3h05m`."""
    earliest, latest = (
        end and duration(max(0, end.timestamp() - time.time()))
        for end in (forecast.earliest, forecast.latest)
    )
    if not latest:
        return f"at least {earliest}" if earliest else "unknown"
    return f"{earliest} to {latest}" if earliest and earliest != latest else latest


def outlook(forecast: Forecast) -> str:
    words = {"on_time": "on time", "at_risk": "MAY BE LATE", "late": "LATE"}
    return words[forecast.outlook]


def verdict(deadline: datetime, forecast: Forecast | None) -> str:
    """The deadline, whether it will be met, and if not why."""
    if not forecast:
        return f"{when(deadline)}, no forecast yet"
    reason = f" ({printable(forecast.reason)})" if forecast.reason else ""
    return f"{when(deadline)}, {outlook(forecast)}{reason}"


def state(status: Status) -> str:
    return "paused" if status.paused and not status.done else status.state


def tally(status: Status) -> str:
    return f"{status.completed + status.failed:,}/{status.total:,}"


def remarks(status: Status) -> list[str]:
    """What is worth saying beside the tally."""
    said = []
    forecast = None if status.done else status.forecast
    # First, since a narrow terminal cuts off the end.
    if forecast and forecast.outlook != "on_time":
        said.append(outlook(forecast))
    if status.failed:
        invalid = f" ({status.invalid:,} invalid)" if status.invalid else ""
        said.append(f"{status.failed:,} failed{invalid}")
    if status.reused:
        said.append(f"{status.reused:,} reused")
    if status.truncated:
        said.append(f"{status.truncated:,} truncated")
    if status.requests_per_second and not status.done:
        rate = status.requests_per_second
        said.append(f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s")
    if forecast and forecast.earliest:
        said.append(f"ETA {time_left(forecast)}")
    if status.waiting:
        said.append(printable(status.waiting))
    return said
