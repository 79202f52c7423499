"""Check a flex request as a batch's line is checked, and admit it to a class or refuse it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from app.access.caller import Caller
from app.contract.document import Contract, QueueClass
from app.contract.guard import guard_body, limit_output
from app.contract.permissions import class_is_full, permitted_class
from app.flex.queues import FlexDepth
from app.flex.requests import CLASS_HEADER, AdmissionOutcome, FlexRequest, QueueKey
from app.flex.router import Router
from app.flex.snapshot import Snapshot, serving
from app.http.bodies import check_value_count
from app.http.errors import ApiError, InvalidRequest, QuotaExceeded
from app.http.replies import HEADER_VALUE, REQUEST_ID
from app.inputs.reading import ServedModels
from app.inputs.reading.envelope import Envelopes
from app.ledger.models import BYTES_PER_TOKEN
from app.ledger.outcomes import dig
from app.settings import Settings
from slackwater._shared.reading.problems import InputProblem, Refusal
from slackwater._shared.reading.values import parse

# This is for one tenant at one process, where each request takes a connection.
_MAX_REQUESTS = 10_000
_MODEL_STATUS = {"model_not_found": 404, "model_not_allowed": 403}


@dataclass(frozen=True, slots=True)
class Intake:
    settings: Settings
    contract: Contract
    snapshot: Snapshot
    router: Router

    def admit(
        self, caller: Caller, endpoint: str, headers: Mapping[str, str], raw: bytes
    ) -> FlexRequest:
        """Raise an `ApiError` unless the request may wait."""
        name = permitted_class(self.contract, caller, headers.get(CLASS_HEADER), CLASS_HEADER)
        passed_on = _trace_headers(headers)
        check_value_count(raw)
        body = parse(raw.strip(), 1, self.settings.max_depth)
        if isinstance(body, InputProblem):
            raise InvalidRequest(f"The body, line {body.line}: {body.message}", code="invalid_body")
        if not isinstance(body, dict):
            raise InvalidRequest("The body must be a JSON object.", code="invalid_body")
        stream, usage = body.get("stream"), dig(body, "stream_options", "include_usage")
        if not isinstance(stream, bool | None):
            raise InvalidRequest("`stream` must be true or false.", param="stream")
        # This is the tier. vLLM would refuse or ignore the field.
        body.pop("service_tier", None)
        try:
            envelopes = Envelopes(endpoint, self._models(caller), self.settings.max_depth)
            line = envelopes.open(1, "", {"body": body})
        except Refusal as refusal:
            param = (refusal.param or "").removeprefix("body").lstrip(".") or None
            status = _MODEL_STATUS.get(refusal.code, 400)
            raise ApiError(status, refusal.message, code=refusal.code, param=param) from None
        key = QueueKey(caller.tenant, name, endpoint, line.model or "")
        try:
            self._check_tenant(caller, len(line.body_json), self.contract.classes[name])
            key, admission = self._find_room(key, len(line.body_json) // BYTES_PER_TOKEN)
        except ApiError:
            self.router.count_refusal(caller.tenant, name)
            raise
        own = self.contract.classes[key.queue_class]
        # The dispatcher applies both. This only spares the caller a wait for the refusal.
        guard_body(self.contract.requests, caller.tenant, line.body)
        limit_output(own.limits, endpoint, line.body)
        return FlexRequest(
            queue=key,
            # orjson's bytes keep the whole of a buffer that can be many times their length.
            body=bytes(memoryview(line.body_json)),
            headers=passed_on,
            stream=bool(stream) and endpoint.endswith(("/completions", "/responses")),
            include_usage=usage is True,
            admission=admission,
            wait_limit_s=own.limits.flex_wait_seconds,
            retry_after_seconds=own.when_full.retry_after_seconds,
        )

    def _models(self, caller: Caller) -> ServedModels:
        if not (served := self.snapshot.models):
            message = "No backend has listed its models yet. `slackwater backends` says why."
            raise ApiError(503, message, code="no_backend", headers={"Retry-After": "2"})
        return ServedModels(served, self.settings.model_aliases, caller.models, served)

    def _check_tenant(self, caller: Caller, size: int, own: QueueClass) -> None:
        here, quota = self.router.tenants[caller.tenant], caller.quotas.queued_tokens
        headers = {"Retry-After": str(own.when_full.retry_after_seconds)}
        if here.requests >= _MAX_REQUESTS:
            message = (
                f"A tenant may have {_MAX_REQUESTS:,} requests waiting at one API process. "
                "Send fewer at once, or use a batch."
            )
            raise ApiError(429, message, code="too_many_waiting", headers=headers)
        if quota is not None:
            tokens, limit = size // BYTES_PER_TOKEN, f"This key's quota is {quota:,} queued tokens"
            if tokens > quota:
                raise QuotaExceeded(f"{limit}, and this request has about {tokens:,}.")
            if (held := here.tokens + self.snapshot.tenants[caller.tenant].tokens) + tokens > quota:
                message = f"{limit}: {held:,} are queued, and this request has about {tokens:,}."
                raise ApiError(429, message, code="quota_exceeded", headers=headers)

    def _find_room(self, key: QueueKey, tokens: int) -> tuple[QueueKey, AdmissionOutcome]:
        """Follow the contract's `when_full`, which has no loops."""
        outcome: AdmissionOutcome = "accepted"
        while True:
            own, held = self.contract.classes[key.queue_class], self._held(key.queue_class)
            ceiling, when_full = own.limits.queued_tokens, own.when_full
            if ceiling is None or held.tokens + tokens <= ceiling:
                return key, outcome
            rerouted = replace(key, backend=when_full.to)
            if when_full.action == "downgrade":
                key, outcome = replace(key, queue_class=when_full.to or ""), "downgraded"
            elif when_full.action == "reroute" and serving(self.snapshot.backends, rerouted):
                return rerouted, "rerouted"
            elif when_full.action == "queue" and held.requests < when_full.queue_limit:
                return key, "queued"
            else:
                raise class_is_full(key.queue_class, own)

    def _held(self, name: str) -> FlexDepth:
        here, elsewhere = self.router.classes[name], self.snapshot.classes[name]
        return FlexDepth(here.requests + elsewhere.requests, tokens=here.tokens + elsewhere.tokens)


def _trace_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """With these the caller finds its request in the engine's log and traces."""
    given = {name: headers[name] for name in (REQUEST_ID, "traceparent") if headers.get(name)}
    for name, value in given.items():
        if not HEADER_VALUE.fullmatch(value):
            raise InvalidRequest(f"{name} may have 200 printable ASCII characters.", param=name)
    return given
