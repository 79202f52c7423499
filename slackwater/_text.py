"""Words for people. What came from a file or a backend is made harmless to a terminal first."""

import time

from slackwater._status import Status


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))


def local_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def state(status: Status) -> str:
    return "paused" if status.paused and not status.done else status.state


def tally(status: Status) -> str:
    return f"{status.completed + status.failed:,}/{status.total:,}"


def remarks(status: Status) -> list[str]:
    """What is worth saying beside the tally."""
    said = []
    if status.failed:
        said.append(f"{status.failed:,} failed")
    if status.reused:
        said.append(f"{status.reused:,} reused")
    if status.truncated:
        said.append(f"{status.truncated:,} truncated")
    if status.requests_per_second and not status.done:
        rate = status.requests_per_second
        said.append(f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s")
    if status.eta_seconds is not None and not status.done:
        said.append(f"ETA {duration(status.eta_seconds)}")
    if status.waiting:
        said.append(printable(status.waiting))
    return said
