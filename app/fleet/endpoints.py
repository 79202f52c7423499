from fastapi import APIRouter

from app.access.auth import Operator
from app.fleet import controls
from app.fleet.schemas import BackendList, Choice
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
def release(services: ServicesDep, caller: Operator, choice: Choice | None = None) -> BackendList:
    """End a hold. For a backend that is named, it ends a drain too."""
    with services.db.write() as session:
        controls.release(session, caller, choice.backend if choice else None)
        return BackendList.read(session)
