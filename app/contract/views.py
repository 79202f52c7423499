"""Versions as operators see them: with their evidence, their measurements and in plain words."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.access.key_lookup import callers_by_hash
from app.backends.repository import backend_names
from app.contract.explanation import explain
from app.contract.live import contract_of, live_version
from app.contract.measurements import measured, measured_before, regressions, rollback_target
from app.contract.models import ContractReport, ContractVersion
from app.contract.parsing import to_yaml
from app.contract.reports import Report
from app.contract.rules import unknown_backends
from app.contract.schemas import History, Version, VersionDetail
from app.contract.versions import find_version, standing
from app.infra.services import Services


def show(services: Services, version: int | None) -> VersionDetail:
    with services.db.read() as session:
        live = live_version(session)
        row = live if version is None else find_version(session, version)
        contract, earlier = contract_of(row), measured_before(session, row.version)
        keys = callers_by_hash(session, services.settings.operator_key)
        return VersionDetail(
            **dict(_summary(session, row)),
            live=row is live,
            text=row.text or to_yaml(contract),
            document=contract.model_dump(),
            explanation=explain(contract, list(keys.values())),
            warnings=list(unknown_backends(contract, backend_names(session))),
            previous=None if earlier is None else _summary(session, find_version(session, earlier)),
            rollback_to=rollback_target(row),
        )


def history(services: Services, after: int | None, limit: int) -> History:
    query = select(ContractVersion).order_by(ContractVersion.version.desc()).limit(limit + 1)
    if after is not None:
        query = query.where(ContractVersion.version < after)
    with services.db.read() as session:
        rows = session.scalars(query).all()
        data = [_summary(session, row) for row in rows[:limit]]
    return History(data=data, has_more=len(rows) > limit)


def _summary(session: Session, row: ContractVersion) -> Version:
    if row.report_id is None:
        evidence, report = standing(session, contract_of(row))
    else:
        report = session.get_one(ContractReport, row.report_id)
        evidence = report.verdict
    return Version(
        version=row.version,
        author=row.author,
        reason=row.reason,
        applied_at=int(row.applied_at),
        restores=row.restores,
        forced=row.forced,
        evidence=evidence,
        report=Report.model_validate(report.content) if report else None,
        measured=measured(session, row.version),
        regressions=regressions(session, row),
    )
