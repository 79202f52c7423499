"""A batch as its owner sees it. Everything comes from its own rows and those of the backends."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from app.backends.addresses import is_chosen
from app.backends.labels import label, without_address
from app.backends.models import Backend
from app.backends.repository import list_backends
from app.backends.waiting import slot_warnings, why_waiting
from app.batches import schemas
from app.batches.repository import retries_of
from app.contract.live import live_contract
from app.forecast.repository import ends_of
from app.forecast.schemas import Ends, Forecast
from app.infra.db import now
from app.infra.services import Services
from app.ledger import pace
from app.ledger.lifecycle import ACTIVE, ENDED, Status
from app.ledger.models import Batch

# A batch that waits for one of these has no rate.
_STANDSTILLS = {
    *("paused", "held", "draining", "crash_hold", "class_full", "input_unreadable"),
    *("no_backend", "no_worker", "no_worker_slot", "model_unavailable", "chat_over_bound"),
    *("backend_down", "backend_hung", "backend_unauthorized", "backend_failing"),
}


def describe(
    services: Services, session: Session, batches: Sequence[Batch]
) -> list[schemas.BatchObject]:
    moment = now(session)
    backends = list_backends(session) if any(b.status not in ENDED for b in batches) else []
    may_be_retried = [b.id for b in batches if b.status in ENDED and (b.failed or b.truncated)]
    retries = retries_of(session, may_be_retried)
    ends = ends_of(session, [b.number for b in batches if b.status in ACTIVE])
    return [
        _describe(
            b, _additions(services, session, b, backends, moment, retries, ends.get(b.number))
        )
        for b in batches
    ]


def describe_for_operator(
    services: Services, session: Session, batches: Sequence[Batch]
) -> list[schemas.TenantBatch]:
    """The model keeps only the fields that it lists."""
    return [
        schemas.TenantBatch.model_validate(whole.model_dump() | {"tenant": batch.tenant})
        for batch, whole in zip(batches, describe(services, session, batches), strict=True)
    ]


def _describe(batch: Batch, additions: schemas.Additions) -> schemas.BatchObject:
    times = {
        f"{status}_at": _whole(getattr(batch, f"{status}_at"))
        for status in ("created", "expires", *Status)
        if status != Status.VALIDATING
    }
    return schemas.BatchObject.model_validate(
        {
            "id": batch.id,
            "endpoint": batch.endpoint,
            "model": batch.models[0] if len(batch.models) == 1 else None,
            "input_file_id": batch.input_file_id,
            "completion_window": batch.completion_window,
            "status": batch.status,
            "errors": {"data": batch.problems} if batch.problems else None,
            "output_file_id": batch.output_file_id,
            "error_file_id": batch.error_file_id,
            **times,
            "request_counts": {
                "total": batch.total,
                "completed": batch.completed,
                "failed": batch.failed,
            },
            "usage": {
                "input_tokens": batch.input_tokens,
                "output_tokens": batch.output_tokens,
                "total_tokens": batch.input_tokens + batch.output_tokens,
                "input_tokens_details": {"cached_tokens": batch.cached_tokens},
                "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            },
            "metadata": batch.user_metadata,
            "slackwater": additions,
        }
    )


def _whole(moment: float | None) -> int | None:
    return None if moment is None else int(moment)


def _additions(
    services: Services,
    session: Session,
    batch: Batch,
    backends: list[Backend],
    moment: float,
    retries: dict[str | None, str],
    ends: Ends | None,
) -> schemas.Additions:
    usable = [backend for backend in backends if _can_run(backend, batch)]
    ended_at = getattr(batch, f"{batch.status}_at") if batch.status in ENDED else None
    waiting = None if ended_at else _waiting(session, batch, usable, moment)
    rate = None if not waiting or waiting[0] in _STANDSTILLS else _rate(batch, moment)
    forecast = ends and Forecast.of(ends, batch.deadline, moment)
    eta = max(0.0, ends.expected_at - moment) if ends and ends.expected_at else None
    return schemas.Additions(
        name=batch.name,
        queue_class=batch.queue_class,
        paused=batch.paused,
        paused_by=batch.paused_by,
        invalid=batch.invalid,
        validate_answers=batch.validate_answers,
        not_run=batch.not_run,
        retried_by=retries.get(batch.id),
        models=batch.models,
        requests_per_second=None if rate is None else round(rate, 4),
        deadline=int(batch.deadline),
        forecast=forecast,
        eta_seconds=None if eta is None else round(eta, 1),
        waiting=schemas.Waiting(code=waiting[0], message=waiting[1]) if waiting else None,
        warnings=_warnings(batch, usable, forecast) + slot_warnings(session, usable, moment),
        truncated=batch.truncated,
        empty=batch.empty,
        common_errors=batch.error_groups,
        validation_errors=batch.problem_count,
        retry_of=batch.retry_of,
        retry_max_tokens=batch.retry_max_tokens,
        reuse_from=batch.reuse_from,
        reused=batch.reused,
        group_prefixes=batch.group_prefixes,
        admission=batch.admission,
        contract_versions=live_contract(services).versions_during(batch.created_at, ended_at),
    )


def _rate(batch: Batch, moment: float) -> float | None:
    if not (batch.in_progress_at and batch.recent_results_at):
        return None
    return pace.rate(batch.recent_results, batch.recent_results_at, batch.in_progress_at, moment)


def _can_run(backend: Backend, batch: Batch) -> bool:
    if batch.status == Status.VALIDATING:
        return True
    return batch.status == Status.IN_PROGRESS and (
        is_chosen(backend.name, batch.backend)
        and any(model in (backend.models or ()) for model in batch.models)
    )


def _waiting(
    session: Session, batch: Batch, backends: list[Backend], moment: float
) -> tuple[str, str] | None:
    if batch.step_failures:
        return "step_failing", "a worker failed at this step and will try again; its log says why"
    if batch.awaits_models and batch.status == Status.VALIDATING:
        causes = [_said_by(one, one.status["message"]) for one in backends if one.status]
        cause = "; ".join(causes) if backends else "none has been added"
        return "no_models", "no backend has listed its models yet" + (cause and f" ({cause})")
    if batch.status != Status.IN_PROGRESS:
        return None
    if batch.paused:
        return (
            "paused",
            f"paused by {'an operator' if 'operator' in batch.paused_by else 'its owner'}",
        )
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
    if batch.status == Status.COMPLETED and not (batch.completed or batch.invalid):
        warnings.append("Every request failed.")
    return warnings
