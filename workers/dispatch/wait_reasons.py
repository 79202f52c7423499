"""Why work waits for a backend, in the words that its status and its batches show."""

from http import HTTPStatus
from typing import NamedTuple

from app.backends.pacing import EXPLANATIONS, Reason
from app.ledger.suspects import BACKEND_HUNG
from workers.engines.vllm.failures import Failure

_QUOTED_CHARACTERS = 200


class WaitReason(NamedTuple):
    code: str
    message: str


DOWN = WaitReason("backend_down", "waiting for the backend, which is down")
HUNG = WaitReason(BACKEND_HUNG, "waiting for the backend, which takes requests and does not answer")
NO_ADAPTER_SLOT = WaitReason(Reason.ADAPTER_RESERVE.value, EXPLANATIONS[Reason.ADAPTER_RESERVE])
_FAILING = WaitReason("backend_failing", "waiting for the backend, which fails every request")
_UNAUTHORIZED = WaitReason("backend_unauthorized", "waiting for the backend to accept its API key")
_NO_MODEL = WaitReason("model_unavailable", "waiting for the backend to serve the model")
_OVERLOADED = WaitReason(Reason.OVERLOADED.value, EXPLANATIONS[Reason.OVERLOADED])


def after_failed_control(failure: Failure, api_key: str | None) -> WaitReason:
    reason = _NO_MODEL if failure.status == HTTPStatus.NOT_FOUND else _FAILING
    return quoting(_OVERLOADED if failure.overloaded else reason, failure, api_key)


def quoting(reason: WaitReason, failure: Failure, api_key: str | None) -> WaitReason:
    """Add the backend's reply. Every tenant sees it, so it must answer a request of our own."""
    if failure.status is None:
        return reason
    if failure.unauthorized:
        reason = _UNAUTHORIZED
    said = failure.message.replace(api_key, "[key]") if api_key else failure.message
    said = "".join(filter(str.isprintable, " ".join(said.split())[:_QUOTED_CHARACTERS]))
    return WaitReason(reason.code, f"{reason.message} (HTTP {failure.status}: {said})")
