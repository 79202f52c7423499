"""The impact report: what batch work gained, and what it cost chat."""

from sqlalchemy.orm import Session

from app.backends.costs import engine_seconds
from app.backends.repository import find_backend
from app.experiment.slowdown import measure
from app.experiment.store import blocks_of
from app.history.models import UsageSample
from app.history.percentiles import cumulative, percentile
from app.history.reading import Activity, Span, Sums, activities, usage_by
from app.history.reasons import in_words, kind_of
from app.history.schemas import ChatImpact, FlexUsage, Impact, ImpactReport, ReasonTime, TenantUsage
from app.infra.db import now

_HOUR = 3600


def impact_report(session: Session, since: str, tenant: str | None = None) -> ImpactReport:
    """A tenant's has nothing of the backends, of chat or of other tenants."""
    span = Span.before(now(session), since)
    tenants = usage_by(session, span, UsageSample.tenant, tenant=tenant)
    flex = usage_by(session, span, UsageSample.queue_class, tenant=tenant, flex=True)
    if tenant is None:
        found = activities(session, span)
        total = found[None]
        backends = [backend_impact(session, span, name, own) for name, own in found.items() if name]
    else:
        total, backends = Activity(), []
        total.by_load[True].update(tenants.get(tenant))
    report = ImpactReport(
        start=span.start,
        end=int(span.end),
        total=_impact(None, total),
        backends=backends,
        flex=[_flex(name, sums) for name, sums in flex.items()],
        tenants=[
            TenantUsage.model_validate(_rounded(sums) | {"tenant": name})
            for name, sums in tenants.items()
        ],
    )
    _add_used_hours(session, report)
    return report


def backend_impact(session: Session, span: Span, backend: str, activity: Activity) -> Impact:
    impact = _impact(backend, activity)
    impact.slowdown = measure(blocks_of(session, backend, span.start))
    impact.used_hours = _hours(session, backend, impact.input_tokens, impact.output_tokens)
    return impact


def _hours(session: Session, backend: str | None, prompt: int, output: int) -> float | None:
    found = find_backend(session, backend or "")
    seconds = engine_seconds(found.learned if found else None, prompt, output)
    return None if seconds is None else seconds / _HOUR


def _add_used_hours(session: Session, report: ImpactReport) -> None:
    """A tenant's tokens are not kept by backend, so each costs what the mean token did."""
    if not (known := [impact for impact in report.backends if impact.used_hours is not None]):
        return
    report.total.used_hours = whole = sum(impact.used_hours or 0 for impact in known)
    reading = sum(_hours(session, impact.backend, impact.input_tokens, 0) or 0 for impact in known)
    per_input = reading / max(1, sum(impact.input_tokens for impact in known))
    per_output = (whole - reading) / max(1, sum(impact.output_tokens for impact in known))
    for tenant in report.tenants:
        tenant.used_hours = per_input * tenant.input_tokens + per_output * tenant.output_tokens


def _impact(backend: str | None, activity: Activity) -> Impact:
    whole, beside, alone = activity.whole, activity.by_load[True], activity.by_load[False]
    return Impact(
        backend=backend,
        watched_seconds=round(whole["seconds"], 1),
        batch_seconds=round(beside["seconds"], 1),
        spare_hours=whole["spare_seconds"] / _HOUR,
        answers=round(whole["answers"]),
        input_tokens=round(whole["input_tokens"]),
        output_tokens=round(whole["output_tokens"]),
        pauses=round(whole["pauses"]),
        chat=_chat(whole),
        chat_with_batch=_chat(beside),
        chat_without_batch=_chat(alone),
        reasons=[
            ReasonTime(
                code=code, kind=kind_of(code), message=in_words(code), seconds=round(seconds, 1)
            )
            for code, seconds in activity.seconds_by_reason.most_common()
        ],
    )


def _flex(queue_class: str, sums: Sums) -> FlexUsage:
    own = {"queue_class": queue_class, "wait_seconds": sums.ratio("wait_seconds", "answers")}
    return FlexUsage.model_validate(_rounded(sums) | own)


def _rounded(sums: Sums) -> dict[object, int]:
    return {name: round(value) for name, value in sums.items()}


def _chat(sums: Sums) -> ChatImpact:
    ttft, tpot = cumulative(sums, "ttft"), cumulative(sums, "tpot")
    return ChatImpact(
        seconds=round(sums["chat_seconds"], 1),
        ttft_seconds=sums.ratio("ttft_sum", "ttft_count"),
        tpot_seconds=sums.ratio("tpot_sum", "tpot_count"),
        ttft_p50_seconds=percentile(ttft, 50),
        ttft_p95_seconds=percentile(ttft, 95),
        tpot_p50_seconds=percentile(tpot, 50),
        tpot_p95_seconds=percentile(tpot, 95),
    )
