"""The impact report: what batch work gained, and what it cost chat."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy.orm import Session

from app.backends.costs import engine_seconds
from app.backends.repository import find_backend
from app.experiment.slowdown import measure
from app.experiment.store import blocks_of
from app.history.models import Bucket, Sample, Usage
from app.history.percentiles import Count, counts_by_backend, cumulative, percentile
from app.history.reading import Span, Sums, sums_by
from app.history.reasons import in_words, kind_of
from app.history.schemas import ChatImpact, FlexUsage, Impact, ImpactReport, ReasonTime, TenantUsage
from app.history.usage import of_tenant, usage_by
from app.infra.db import now

_HOUR = 3600


class Part(NamedTuple):
    reason: str
    loaded: bool
    sums: Sums


def impact_report(session: Session, since: str) -> ImpactReport:
    span = Span.before(now(session), since)
    parts: dict[str, list[Part]] = defaultdict(list)
    groups = (Sample.backend, Sample.reason, Sample.loaded)
    for (backend, reason, loaded), sums in sums_by(session, span.covers(Sample), *groups):
        parts[backend].append(Part(reason, loaded, sums))
    counts = counts_by_backend(session, span.covers(Bucket))
    every_part = (part for own in parts.values() for part in own)
    total = impact_of(None, every_part, [count for own in counts.values() for count in own])
    backends = [
        backend_impact(session, span, name, own, counts[name]) for name, own in parts.items()
    ]
    report = _report(session, span, None, total, backends)
    _add_used_hours(session, report)
    return report


def backend_impact(
    session: Session, span: Span, backend: str, parts: list[Part], counts: Sequence[Count]
) -> Impact:
    impact = impact_of(backend, parts, counts)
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
    reading = sum(_hours(session, one.backend, one.input_tokens, 0) or 0 for one in known)
    per_input = reading / max(1, sum(impact.input_tokens for impact in known))
    per_output = (whole - reading) / max(1, sum(impact.output_tokens for impact in known))
    for tenant in report.tenants:
        tenant.used_hours = per_input * tenant.input_tokens + per_output * tenant.output_tokens


def tenant_report(session: Session, since: str, tenant: str) -> ImpactReport:
    """It has nothing of the backends, of chat or of other tenants."""
    span = Span.before(now(session), since)
    own = usage_by(session, span.covers(Usage) & of_tenant(tenant), Usage.tenant)
    total = impact_of(None, [Part("", True, sums) for _, sums in own], [])
    return _report(session, span, tenant, total, [])


def _report(
    session: Session, span: Span, tenant: str | None, total: Impact, backends: list[Impact]
) -> ImpactReport:
    shown = span.covers(Usage) & of_tenant(tenant)
    flex = usage_by(session, shown & Usage.flex, Usage.queue_class)
    return ImpactReport(
        start=span.start,
        end=int(span.end),
        total=total,
        backends=backends,
        flex=[_flex(name, sums) for (name,), sums in flex],
        tenants=[
            TenantUsage.model_validate(_whole(sums) | {"tenant": name})
            for (name,), sums in usage_by(session, shown, Usage.tenant)
        ],
    )


def impact_of(backend: str | None, parts: Iterable[Part], counts: Sequence[Count]) -> Impact:
    whole, beside, alone, reasons = Sums(), Sums(), Sums(), Counter[str]()
    for reason, loaded, sums in parts:
        whole.update(sums)
        (beside if loaded else alone).update(sums)
        reasons[reason] += sums["seconds"]
    return Impact(
        backend=backend,
        watched_seconds=round(whole["seconds"], 1),
        batch_seconds=round(beside["seconds"], 1),
        spare_hours=whole["spare_seconds"] / _HOUR,
        answers=round(whole["answers"]),
        input_tokens=round(whole["input_tokens"]),
        output_tokens=round(whole["output_tokens"]),
        pauses=round(whole["pauses"]),
        chat=_chat(whole, counts, loaded=None),
        chat_with_batch=_chat(beside, counts, loaded=True),
        chat_without_batch=_chat(alone, counts, loaded=False),
        reasons=[
            ReasonTime(
                code=code, kind=kind_of(code), message=in_words(code), seconds=round(seconds, 1)
            )
            for code, seconds in reasons.most_common()
            if code
        ],
    )


def _flex(queue_class: str, sums: Sums) -> FlexUsage:
    mean_wait = sums.ratio("wait_seconds", "answers")
    return FlexUsage.model_validate(
        _whole(sums) | {"queue_class": queue_class, "wait_seconds": mean_wait}
    )


def _whole(sums: Sums) -> dict[str, int]:
    return {name: round(value) for name, value in sums.items()}


def _chat(sums: Sums, counts: Sequence[Count], loaded: bool | None) -> ChatImpact:
    ttft, tpot = cumulative(counts, "ttft", loaded), cumulative(counts, "tpot", loaded)
    return ChatImpact(
        seconds=round(sums["chat_seconds"], 1),
        ttft_seconds=sums.ratio("ttft_sum", "ttft_count"),
        tpot_seconds=sums.ratio("tpot_sum", "tpot_count"),
        ttft_p50_seconds=percentile(ttft, 50),
        ttft_p95_seconds=percentile(ttft, 95),
        tpot_p50_seconds=percentile(tpot, 50),
        tpot_p95_seconds=percentile(tpot, 95),
    )
