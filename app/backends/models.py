from collections.abc import Iterable
from typing import Any

from sqlalchemy import Integer, false, true
from sqlalchemy.orm import Mapped, mapped_column

from app.backends.status import BackendStatus
from app.infra.db import Base, Serial

# How long a dead dispatcher holds up its backend. A live one renews many times within it.
LEASE_SECONDS = 15.0
# A worker reports on each backend every few seconds, whether or not there is work.
_STATUS_FRESH_SECONDS = 30.0
TIMETABLE_HOLD = "hold:timetable"
"""This stop goes on with its end in words, such as ` until Monday 18:00 CET`, if it has one."""


class Configured:
    """What an operator says of a backend, or of all those behind a DNS name."""

    url: Mapped[str]
    """The server's root, without `/v1` or a final slash."""
    credential: Mapped[str | None]
    """Where its key is, `env:NAME` or `file:PATH`, and never the key itself."""
    ca: Mapped[str | None]
    """The certificates, in PEM, that are trusted for it in place of the system's."""
    held: Mapped[bool] = mapped_column(default=False, server_default=false())
    """It is sent nothing, and what was open is closed."""
    draining: Mapped[bool] = mapped_column(default=False, server_default=false())
    """It finishes what it has claimed, and claims no more."""
    stops: Mapped[list[Any]] = mapped_column(default=list, server_default="[]")
    """Each hold and drain that is in force, such as `hold:all`, `drain:group` or `hold:own`."""

    def set_stops(self, stops: Iterable[str]) -> None:
        """`held` and `draining` follow from these, and are there for queries to read."""
        self.stops = sorted(set(stops))
        self.held = any(stop.startswith("hold:") for stop in self.stops)
        self.draining = any(stop.startswith("drain:") for stop in self.stops)


class Backend(Configured, Base):
    __tablename__ = "backends"
    # A stale dispatcher must never take a new backend for the one that it had.
    __table_args__ = ({"sqlite_autoincrement": True},)

    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)

    group_name: Mapped[str | None]
    """The `Group` that it is a replica of."""
    server_name: Mapped[str | None]
    """The name in a replica's certificate, since its URL has only an address."""
    missing_since: Mapped[float | None]
    """When its address left its group's DNS name."""
    ramp_from: Mapped[float | None]
    """When it began to answer, if it joined a group that was already known."""

    models: Mapped[dict[str, Any] | None]
    """The entries of its last `/v1/models` by id. None until it has answered."""
    status: Mapped[dict[str, Any] | None]
    """A `BackendStatus`."""
    status_at: Mapped[float | None]
    learned: Mapped[dict[str, Any] | None]
    """What one dispatcher leaves for the next."""

    lease_token: Mapped[int] = mapped_column(default=0)
    """Rises whenever the lease begins or ends, which shuts out whoever had it."""
    lease_expires_at: Mapped[float | None]
    """None while nobody holds it."""

    @property
    def held_by_operator(self) -> bool:
        """Unlike the timetable's, such a hold has no end that can be foreseen."""
        holds = [stop for stop in self.stops if stop.startswith("hold:")]
        return any(not stop.startswith(TIMETABLE_HOLD) for stop in holds)

    @property
    def leaving(self) -> bool:
        return self.draining or self.missing_since is not None

    @property
    def takes_work(self) -> bool:
        return not (self.held or self.leaving)

    @property
    def known_down(self) -> bool:
        return self.status is not None and not self.status["reachable"]

    @property
    def needs_slot(self) -> bool:
        return self.takes_work and not self.known_down

    def fresh_status(self, now: float) -> BackendStatus | None:
        """An old report says nothing about the present."""
        is_fresh = (self.status_at or 0) > now - _STATUS_FRESH_SECONDS
        return BackendStatus(**self.status) if self.status and is_fresh else None

    def is_dispatching(self, now: float) -> bool:
        return (self.lease_expires_at or 0) > now


class Group(Configured, Base):
    """A DNS name. Each address behind it is a backend, which takes after this row."""

    __tablename__ = "backend_groups"

    name: Mapped[str] = mapped_column(primary_key=True)
    looked_up: Mapped[bool] = mapped_column(default=False)
    problem: Mapped[str | None]
    """What was wrong with the last look-up."""


class Fleet(Base):
    """One row. Whoever adds, removes or holds backends locks it first."""

    __tablename__ = "fleet"

    id: Mapped[int] = mapped_column(Integer, primary_key=True, autoincrement=False)
    held: Mapped[bool]
    """Whether a backend that is added starts held."""
    cache_secret: Mapped[str] = mapped_column(server_default="")
    """Part of each tenant's `cache_salt`, so that nobody who reaches vLLM itself can make one."""


class Worker(Base):
    """A `slackwater worker` that is alive, or was a moment ago."""

    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    slots: Mapped[int] = mapped_column(Integer)
    """How many backends it can feed at once."""
    has_store: Mapped[bool] = mapped_column(default=True, server_default=true())
    """Whether it could reach the file store when it last looked."""
    expires_at: Mapped[float]
