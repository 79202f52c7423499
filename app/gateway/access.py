"""Who may send what through the gateway."""

from aiohttp import web

from app.access.caller import LOCAL_CALLER, Caller
from app.access.local import foreign_cause
from app.access.ring import KeyRing
from app.contract.document import Contract
from app.contract.permissions import class_at_gateway
from app.http.errors import ApiError, Unauthenticated


def identify(keys: KeyRing, request: web.Request) -> Caller:
    headers = request.headers
    if keys.is_open:
        if cause := foreign_cause(request.remote, headers.get("Host"), headers.get("Origin")):
            raise ApiError(403, cause, code="foreign_request")
        return LOCAL_CALLER
    # Anthropic's clients send their key in a header of their own.
    caller = keys.identify(headers.get("Authorization") or f"Bearer {headers.get('X-Api-Key', '')}")
    if caller is None:
        raise Unauthenticated
    return caller


def class_of(caller: Caller, contract: Contract) -> str:
    name = class_at_gateway(contract, caller)
    if name is None:
        known = ", ".join(contract.classes_for("gateway")) or "none"
        message = f"This key has no class at the gateway. The contract has: {known}."
        raise ApiError(403, message, code="queue_class_not_allowed")
    return name


def check_model(caller: Caller, model: object) -> None:
    if caller.models is not None and model not in caller.models:
        message = f"This key must name one of its models: {', '.join(caller.models)}."
        raise ApiError(403, message, code="model_not_allowed", param="model")
