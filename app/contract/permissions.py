"""Which queue classes are open to a caller."""

from app.access.caller import Caller
from app.contract.document import Contract, QueueClass
from app.http.errors import ApiError, InvalidRequest


def job_classes(contract: Contract, caller: Caller) -> list[str]:
    return [
        name
        for name, found in contract.classes_for("jobs").items()
        if _admits(found, caller) and (caller.classes is None or name in caller.classes)
    ]


def permitted_class(contract: Contract, caller: Caller, requested: str | None, param: str) -> str:
    allowed = job_classes(contract, caller)
    if requested is None and allowed:
        # A key without the default class gets its least urgent one, so that any client works.
        return contract.default_class if contract.default_class in allowed else allowed[-1]
    if requested is not None and requested in allowed:
        return requested
    choices = f"The classes allowed are: {', '.join(allowed) or 'none'}."
    if requested is not None and requested not in contract.classes_for("jobs"):
        message = f"There is no queue class {requested[:100]!r} for jobs. {choices}"
        raise InvalidRequest(message, code="unknown_queue_class", param=param)
    message = f"This key may not use the queue class {requested or contract.default_class!r}."
    raise ApiError(403, f"{message} {choices}", code="queue_class_not_allowed", param=param)


def class_is_full(name: str, own: QueueClass) -> ApiError:
    seconds = own.when_full.retry_after_seconds
    return ApiError(
        429,
        f"The queue class {name} is full. Try again in {seconds} s, or use another class.",
        code="queue_class_full",
        headers={"Retry-After": str(seconds)},
    )


def class_at_gateway(contract: Contract, caller: Caller) -> str | None:
    """None where the caller may not use the gateway. An operator has the most urgent class."""
    by_default = caller.operator and caller.gateway_class is None
    for name, found in contract.classes_for("gateway").items():
        if _admits(found, caller) and (by_default or name == caller.gateway_class):
            return name
    return None


def _admits(queue_class: QueueClass, caller: Caller) -> bool:
    return queue_class.tenants is None or caller.tenant in queue_class.tenants
