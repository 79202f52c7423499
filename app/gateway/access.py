"""Who may send what through the gateway."""

from app.access.caller import Caller
from app.contract.document import Contract
from app.contract.permissions import class_at_gateway
from app.http.errors import ApiError


def admit(caller: Caller, contract: Contract, model: object) -> str:
    """Return the caller's class, or raise an `ApiError`."""
    name = class_at_gateway(contract, caller)
    if name is None:
        known = ", ".join(contract.classes_for("gateway")) or "none"
        message = f"This key has no class at the gateway. The contract has: {known}."
        raise ApiError(403, message, code="queue_class_not_allowed")
    if caller.models is not None and model not in caller.models:
        message = f"This key must name one of its models: {', '.join(caller.models)}."
        raise ApiError(403, message, code="model_not_allowed", param="model")
    return name
