"""Keeps the timetable's holds among the backends' stops, where they act as an operator's do."""

from collections.abc import Iterable
from datetime import datetime
from zoneinfo import ZoneInfo

from app.backends.models import TIMETABLE_HOLD, Backend
from app.backends.repository import list_backends
from app.contract.document import Contract
from app.contract.live import live_contract
from app.contract.timetable import holds_between
from app.fleet.registry import Roster
from app.infra.services import Services

# A hold that has not ended after a week and a day never ends.
_LOOK_AHEAD_SECONDS = 8 * 86400


def follow_timetable(services: Services, at: float) -> None:
    """Begin and end the holds that are due at this Unix time. It writes only for a change."""
    contract = live_contract(services).current()
    with services.db.read() as session:
        if not _changes(contract, list_backends(session), at):
            return
    with services.db.write() as session:
        for backend, stops in _changes(contract, Roster.lock(session).backends, at).items():
            backend.set_stops(stops)


def _changes(contract: Contract, backends: Iterable[Backend], at: float) -> dict[Backend, set[str]]:
    changes = {}
    for backend in backends:
        stops = {stop for stop in backend.stops if not stop.startswith(TIMETABLE_HOLD)}
        if contract.timetable and contract.holds(backend.name, at):
            _, end = next(holds_between(contract, backend.name, at, at + _LOOK_AHEAD_SECONDS))
            local = datetime.fromtimestamp(end, ZoneInfo(contract.timetable.time_zone))
            until = f" until {local:%A %H:%M %Z}" if end < at + _LOOK_AHEAD_SECONDS else ""
            stops.add(TIMETABLE_HOLD + until)
        if stops != set(backend.stops):
            changes[backend] = stops
    return changes
