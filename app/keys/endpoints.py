from fastapi import APIRouter

from app.access.auth import Operator
from app.http.dependencies import ServicesDep
from app.http.shapes import Name
from app.keys import service
from app.keys.schemas import Key, KeyList, KeyRequest, NewKey

router = APIRouter(prefix="/slackwater/v1/keys", tags=["Keys"])


@router.post("")
def create_key(services: ServicesDep, caller: Operator, request: KeyRequest) -> NewKey:
    """Make a key. From the first one on, every request needs one."""
    return service.create_key(services, caller, request)


@router.get("")
def list_keys(services: ServicesDep, _: Operator) -> KeyList:
    return KeyList(data=service.list_keys(services))


@router.post("/{key}/revoke")
def revoke_key(services: ServicesDep, caller: Operator, key: Name) -> Key:
    """Revoke a key, by its id or its name. Its batches run on."""
    return service.revoke_key(services, caller, key)
