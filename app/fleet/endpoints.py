from fastapi import APIRouter

from app.access.auth import Operator
from app.fleet import controls
from app.fleet.schemas import BackendList, Choice, Release
from app.http.dependencies import ServicesDep

router = APIRouter(prefix="/slackwater/v1", tags=["Backends"])


@router.get("/backends")
def list_backends(services: ServicesDep, _: Operator) -> BackendList:
    with services.db.read() as session:
        return BackendList.read(session)


@router.post("/hold")
def hold(services: ServicesDep, caller: Operator, choice: Choice | None = None) -> BackendList:
    """Stop batch work at once. Open requests are closed, and run again after a release."""
    with services.db.write() as session:
        controls.hold(session, caller, choice.backend if choice else None)
        return BackendList.read(session)


@router.post("/release")
def release(services: ServicesDep, caller: Operator, choice: Release | None = None) -> BackendList:
    """End one hold, or if the named backend has none, its drain. The others stay."""
    choice = choice or Release()
    with services.db.write() as session:
        controls.release(session, caller, choice.backend, choice.only)
        return BackendList.read(session)
