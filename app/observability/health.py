"""Which parts of the service answer."""

import logging
from collections.abc import Callable
from contextlib import closing

import redis

from app.backends.repository import list_backends
from app.backends.slots import live_slots
from app.infra.db import now
from app.infra.services import Services

log = logging.getLogger(__name__)

ESSENTIAL = ("database", "file store")
"""Without the others, work is still accepted, and only waits."""
_PING_SECONDS = 1.0


def check_parts(services: Services) -> dict[str, bool]:
    """A part is left out where nothing can be known about it."""
    parts: dict[str, bool] = {}

    def read_backends() -> None:
        with services.db.read() as session:
            moment, backends = now(session), list_backends(session)
            parts["workers"] = live_slots(session) > 0
        if statuses := [status for backend in backends if (status := backend.fresh_status(moment))]:
            parts["backends"] = any(status.reachable for status in statuses)

    parts["database"] = _answers(read_backends)
    parts["file store"] = _answers(services.storage.check)
    if url := services.settings.redis_url:
        parts["broker"] = _answers(lambda: _ping(url))
    return parts


def _answers(check: Callable[[], object]) -> bool:
    try:
        check()
    except Exception:
        # Probes come every few seconds, and whatever uses the part logs the cause.
        log.debug("A readiness check failed", exc_info=True)
        return False
    return True


def _ping(url: str) -> None:
    timeouts = {"socket_timeout": _PING_SECONDS, "socket_connect_timeout": _PING_SECONDS}
    with closing(redis.Redis.from_url(url, retry=None, **timeouts)) as client:
        client.ping()
