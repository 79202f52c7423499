"""Which queue classes are open to a caller."""

from app.access.caller import Caller
from app.contract.document import Contract, QueueClass


def job_classes(contract: Contract, caller: Caller) -> list[str]:
    return [
        name
        for name, found in contract.classes_for("jobs").items()
        if _admits(found, caller) and (caller.classes is None or name in caller.classes)
    ]


def class_at_gateway(contract: Contract, caller: Caller) -> str | None:
    """None where the caller may not use the gateway. An operator has the most urgent class."""
    by_default = caller.operator and caller.gateway_class is None
    for name, found in contract.classes_for("gateway").items():
        if _admits(found, caller) and (by_default or name == caller.gateway_class):
            return name
    return None


def _admits(queue_class: QueueClass, caller: Caller) -> bool:
    return queue_class.tenants is None or caller.tenant in queue_class.tenants
