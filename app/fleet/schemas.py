from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from app.backends.engines import recognise
from app.backends.labels import label
from app.backends.models import Backend, Fleet
from app.backends.repository import list_backends, list_groups
from app.backends.slots import live_slots, shortage
from app.backends.waiting import stand_down
from app.fleet.controls import Stop
from app.history.reasons import Kind, kind_of
from app.infra.db import now
from app.ledger.intake import ramp_limit

State = Literal["active", "ramping", "held", "draining", "drained"]


class BackendObject(BaseModel):
    name: str
    label: str = Field(description="What results and batches call it. It shows no address.")
    url: str
    group: str | None = Field(description="The `dns+` backend that it is a replica of.")
    state: State
    stops: list[str] = Field(
        description="Each `hold` and `drain` in force: for `all`, for its `group`, on its `own`, "
        "or by the `timetable`."
    )
    engine: str | None = Field(description="As its list of models shows. Null until it has one.")
    models: list[str]
    reachable: bool | None = Field(description="Null unless a worker has asked it lately.")
    dispatching: bool
    reason: str | None = Field(description="Why no more is being sent.")
    kind: Kind | None = Field(description="What sort of reason that is.")
    message: str | None
    warnings: list[str]
    figures: dict[str, Any]
    updated_at: int | None

    @classmethod
    def of(cls, backend: Backend, now: float) -> Self:
        status = backend.fresh_status(now)
        reason, message = (status.reason, status.message) if status else (None, None)
        if backend.status and not status:
            reason, message = "no_worker", "no worker has reported on it lately"
        if not status or status.reachable:
            reason, message = stand_down(backend) or (reason, message)
        return cls(
            name=backend.name,
            label=label(backend),
            url=backend.url,
            group=backend.group_name,
            state=_state(backend, now),
            stops=backend.stops,
            engine=recognise(backend.models).name if backend.models else None,
            models=list(backend.models or ()),
            reachable=status.reachable if status else None,
            dispatching=backend.is_dispatching(now),
            reason=reason,
            kind=kind_of(reason) if reason else None,
            message=message,
            warnings=status.warnings if status else [],
            figures=status.figures if status else {},
            updated_at=None if backend.status_at is None else int(backend.status_at),
        )


def _state(backend: Backend, now: float) -> State:
    if backend.held:
        return "held"
    if backend.leaving:
        return "draining" if backend.is_dispatching(now) else "drained"
    return "active" if ramp_limit(backend, now) is None else "ramping"


class BackendList(BaseModel):
    object: Literal["list"] = "list"
    data: list[BackendObject]
    held: bool = Field(description="All were put on hold, so one that is added starts held.")
    dispatcher_slots: int = Field(description="How many backends the live workers can feed.")
    warnings: list[str]

    @classmethod
    def read(cls, session: Session) -> Self:
        moment, backends, slots = now(session), list_backends(session), live_slots(session)
        warnings = [shortage(slots, backends), *(group.problem for group in list_groups(session))]
        return cls(
            data=[BackendObject.of(backend, moment) for backend in backends],
            held=session.scalars(select(Fleet.held)).one(),
            dispatcher_slots=slots,
            warnings=[warning for warning in warnings if warning],
        )


class Choice(BaseModel):
    # A misspelt field must not turn a release of one backend into a release of all.
    model_config = ConfigDict(extra="forbid")

    backend: str | None = Field(
        default=None, description="A backend or a `dns+` group. By default all."
    )


class Release(Choice):
    only: Stop | None = Field(
        default=None, description="End this and nothing else, however often the call is repeated."
    )
