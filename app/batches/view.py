"""A batch as its owner sees it. Everything comes from its own rows and those of the backends."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy.orm import Session

from app.backends.addresses import is_chosen
from app.backends.labels import label, without_address
from app.backends.models import Backend
from app.backends.repository import list_backends
from app.backends.waiting import slot_warnings, why_waiting
from app.batches.repository import retries_of
from app.batches.schemas import BatchObject
from app.contract.live import live_contract
from app.forecast.repository import ends_of
from app.forecast.schemas import Forecast
from app.infra.db import now
from app.infra.services import Services
from app.ledger.lifecycle import ACTIVE, ENDED, BatchStatus
from app.ledger.models import Batch

# A batch that waits for one of these has no rate.
_STANDSTILLS = {
    *("paused", "held", "draining", "crash_hold", "class_full", "input_unreadable"),
    *("no_backend", "no_worker", "no_worker_slot", "model_unavailable", "chat_over_bound"),
    *("backend_down", "backend_hung", "backend_unauthorized", "backend_failing"),
}


def describe(services: Services, session: Session, batches: Sequence[Batch]) -> list[BatchObject]:
    return [BatchObject.model_validate(facts) for facts in facts_of(services, session, batches)]


def facts_of(
    services: Services, session: Session, batches: Sequence[Batch]
) -> Iterator[dict[str, Any]]:
    """Each batch's columns, and what follows from them. A schema keeps the fields that it lists."""
    moment, contracts = now(session), live_contract(services)
    backends = list_backends(session) if any(b.status not in ENDED for b in batches) else []
    may_be_retried = [b.id for b in batches if b.status in ENDED and (b.failed or b.truncated)]
    retries = retries_of(session, may_be_retried)
    forecasts = ends_of(session, [b.number for b in batches if b.status in ACTIVE])
    for batch in batches:
        usable = [backend for backend in backends if _can_run(backend, batch)]
        ended_at = getattr(batch, f"{batch.status}_at") if batch.status in ENDED else None
        waiting = None if ended_at else _waiting(session, batch, usable, moment)
        rate = None if not waiting or waiting[0] in _STANDSTILLS else batch.rate(moment)
        ends = forecasts.get(batch.number)
        forecast = ends and Forecast.of(ends, batch.deadline, moment)
        eta = max(0.0, ends.expected_at - moment) if ends and ends.expected_at else None
        columns = {column.key: getattr(batch, column.key) for column in Batch.__mapper__.attrs}
        additions = {
            "retried_by": retries.get(batch.id),
            "requests_per_second": rate and round(rate, 4),
            "deadline": batch.deadline,
            "forecast": forecast,
            "eta_seconds": eta and round(eta, 1),
            "waiting": waiting and {"code": waiting[0], "message": waiting[1]},
            "warnings": _warnings(batch, usable, forecast) + slot_warnings(session, usable, moment),
            "common_errors": batch.error_groups,
            "validation_errors": batch.problem_count,
            "contract_versions": contracts.versions_during(batch.created_at, ended_at),
        }
        usage = {
            "total_tokens": batch.input_tokens + batch.output_tokens,
            "input_tokens_details": columns,
            "output_tokens_details": columns,
        }
        yield columns | {
            "model": batch.models[0] if len(batch.models) == 1 else None,
            "errors": {"data": batch.problems} if batch.problems else None,
            "request_counts": columns,
            "usage": columns | usage,
            "metadata": batch.user_metadata,
            "slackwater": columns | additions,
        }


def _can_run(backend: Backend, batch: Batch) -> bool:
    if batch.status == BatchStatus.VALIDATING:
        return True
    return batch.status == BatchStatus.IN_PROGRESS and (
        is_chosen(backend.name, batch.backend)
        and any(model in (backend.models or ()) for model in batch.models)
    )


def _waiting(
    session: Session, batch: Batch, backends: list[Backend], moment: float
) -> tuple[str, str] | None:
    if batch.lease_failures:
        return "step_failing", "a worker failed at this step and will try again; its log says why"
    if batch.awaits_models and batch.status == BatchStatus.VALIDATING:
        causes = [_said_by(b, b.status["message"]) for b in backends if b.status]
        cause = "; ".join(causes) if backends else "none has been added"
        return "no_models", "no backend has listed its models yet" + (cause and f" ({cause})")
    if batch.status != BatchStatus.IN_PROGRESS:
        return None
    if batch.paused:
        actor = "an operator" if "operator" in batch.paused_by else "its owner"
        return "paused", f"paused by {actor}"
    if batch.held_at is not None:
        return "crash_hold", "held for an operator: a backend crashed twice under the same requests"
    if not batch.admitted:
        return "class_full", "its queue class is full"
    if batch.suspects and batch.suspects == batch.unfinished:
        return "suspects", (
            "what is left was open when a backend went down, "
            "and is retried a few at a time once that backend is back"
        )
    if not backends:
        return "no_backend", f"no backend serves {' or '.join(batch.models)} at present"
    return why_waiting(session, backends, batch.id, moment)


def _said_by(backend: Backend, message: str) -> str:
    return f"{label(backend)}: {without_address(backend, message)}"


def _warnings(batch: Batch, backends: list[Backend], forecast: Forecast | None) -> list[str]:
    warnings = [
        _said_by(backend, warning)
        for backend in backends
        for warning in (backend.status or {}).get("warnings", ())
    ]
    if forecast and forecast.reason:
        verb = "is likely to" if forecast.outlook == "late" else "may"
        end = "end late" if batch.deadline_at else "outlast its window"
        warning = f"This batch {verb} {end}: {forecast.reason}."
        if (forecast.latest_at or 0) > batch.expires_at or not batch.deadline_at:
            warning += f" Lengthen the window with `slackwater extend {batch.id}`."
        warnings.append(warning)
    if batch.cancelled_by_operator:
        warnings.append("An operator cancelled this batch.")
    if batch.input_warning:
        warnings.append(batch.input_warning)
    if batch.reuse_from and batch.total and not batch.reused:
        warnings.append(
            f"No answer of {batch.reuse_from} could be reused. Either every request differs, "
            "or the model has other weights now, or no backend answered when asked which it has, "
            "or that batch's files have been deleted."
        )
    if batch.empty:
        warnings.append(
            f"Empty answers: {batch.empty:,}. With a reasoning model, `max_tokens` or a `stop` "
            "string may have ended them while they were still reasoning."
        )
    if batch.status == BatchStatus.COMPLETED and not (batch.completed or batch.invalid):
        warnings.append("Every request failed.")
    return warnings
