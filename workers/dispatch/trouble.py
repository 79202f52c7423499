"""What is wrong with a backend, in the words that its status and its batches show."""

from dataclasses import dataclass
from http import HTTPStatus

from app.backends.pacing import EXPLANATIONS, Reason
from app.ledger.suspects import BACKEND_HUNG
from workers.engines.vllm.failures import Failure

_QUOTED_CHARACTERS = 200


@dataclass(frozen=True, slots=True)
class Trouble:
    code: str
    message: str


DOWN = Trouble("backend_down", "waiting for the backend, which is down")
HUNG = Trouble(BACKEND_HUNG, "waiting for the backend, which takes requests and does not answer")
NO_ADAPTER_SLOT = Trouble(Reason.ADAPTER_RESERVE.value, EXPLANATIONS[Reason.ADAPTER_RESERVE])
_FAILING = Trouble("backend_failing", "waiting for the backend, which fails every request")
_UNAUTHORIZED = Trouble("backend_unauthorized", "waiting for the backend to accept its API key")
_NO_MODEL = Trouble("model_unavailable", "waiting for the backend to serve the model")
_OVERLOADED = Trouble(Reason.OVERLOADED.value, EXPLANATIONS[Reason.OVERLOADED])


def trouble_from(failure: Failure, api_key: str | None) -> Trouble:
    """For a failed control request."""
    if failure.overloaded:
        return _quoting(_OVERLOADED, failure, api_key)
    missing = failure.status == HTTPStatus.NOT_FOUND
    return _quoting(_NO_MODEL if missing else _FAILING, failure, api_key)


def outage_from(failure: Failure, api_key: str | None) -> Trouble:
    """For a failed reading of the backend's models or health."""
    return _quoting(DOWN, failure, api_key)


def _quoting(trouble: Trouble, failure: Failure, api_key: str | None) -> Trouble:
    """Every tenant sees this, so the failure must be that of a request of our own."""
    if failure.status is None:
        return trouble
    if failure.unauthorized:
        trouble = _UNAUTHORIZED
    said = failure.message.replace(api_key, "[key]") if api_key else failure.message
    said = "".join(filter(str.isprintable, " ".join(said.split())[:_QUOTED_CHARACTERS]))
    return Trouble(trouble.code, f"{trouble.message} (HTTP {failure.status}: {said})")
