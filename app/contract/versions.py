"""Comparing, applying and rolling back contracts, and their reports. Versions are only added."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.access.audit import record
from app.access.caller import Caller
from app.backends.repository import backend_names
from app.contract.document import Contract
from app.contract.live import contract_of, live_version, take_turn
from app.contract.measurements import rollback_target
from app.contract.models import ContractReport, ContractVersion
from app.contract.parsing import Fault, InvalidContract, differences, digest, locate, parse_contract
from app.contract.reports import Report, judge
from app.contract.rules import conflicts
from app.contract.schemas import (
    Applied,
    ApplyRequest,
    Comparison,
    ReportRequest,
    RollbackRequest,
    Standing,
)
from app.http.errors import Conflict, NotFound
from app.infra.db import Database, now
from app.ledger.backlog import batches_by_class

_LACKING = {
    "none": "The contract requires a passing report, and this one has no report.",
    "stale": "This contract's report is stale: its declarations about the engine have changed.",
    "failed": "This contract failed its latest validation.",
}


def compare(db: Database, text: str) -> Comparison:
    """What an apply would change. It refuses the same texts."""
    with db.read() as session:
        contract, live = parse_contract(text), live_version(session)
        if faults := _misfits(session, text, contract, live):
            raise InvalidContract(*faults)
        return Comparison(
            live_version=live.version,
            changes=differences(contract_of(live), contract),
            evidence=standing(session, contract)[0],
        )


def apply(db: Database, caller: Caller, request: ApplyRequest) -> Applied:
    contract = parse_contract(request.text)
    with db.write() as session:
        take_turn(session)
        live = live_version(session)
        before = contract_of(live)
        if contract == before:
            return Applied(version=live.version, changes=[])
        _check_base(live, request.base_version)
        if faults := _misfits(session, request.text, contract, live):
            raise InvalidContract(*faults)
        evidence, report = standing(session, contract)
        required = contract.evidence.required or before.evidence.required
        lacking = evidence == "failed" or (required and evidence != "passed")
        if lacking and not request.force:
            raise Conflict(
                f"{_LACKING[evidence]} Run `slackwater contract validate` on it, "
                "or apply it with --force.",
                code="evidence_required",
            )
        report_id = report.id if report and evidence != "stale" else None
        row = ContractVersion(text=request.text, forced=lacking, report_id=report_id)
        return _add(session, caller, request, row, contract)


def roll_back(db: Database, caller: Caller, request: RollbackRequest) -> Applied:
    """It needs no report, since it is what one does in a hurry."""
    with db.write() as session:
        take_turn(session)
        live = live_version(session)
        _check_base(live, request.base_version)
        target = rollback_target(live) if request.to is None else request.to
        if target is None:
            raise Conflict("The built-in default is live, and no version came before it.")
        old = find_version(session, target)
        if contract_of(old) == contract_of(live):
            return Applied(version=live.version, changes=[])
        if faults := _misfits(session, old.text, contract_of(old), live):
            raise InvalidContract(*faults, heading=f"Version {target} cannot be restored now")
        row = ContractVersion(text=old.text, restores=target, forced=False, report_id=old.report_id)
        return _add(session, caller, request, row, contract_of(old))


def store_report(db: Database, caller: Caller, request: ReportRequest) -> Report:
    contract = parse_contract(request.text)
    checks = judge(contract, request.candidate, request.live)
    with db.write() as session:
        report = Report(
            engine=request.engine,
            created_at=int(now(session)),
            author=caller.name,
            live_version=request.live_version,
            checks=checks,
            passed=all(check.passed for check in checks),
        )
        row = ContractReport(
            digest=digest(contract),
            rules_digest=digest(contract, engines=False),
            content=report.model_dump(),
        )
        session.add(row)
        record(session, caller, "contract.validate", row.digest[:12], row.verdict)
    return report


def standing(session: Session, contract: Contract) -> tuple[Standing, ContractReport | None]:
    """The contract's latest report, or else the latest for the same rules on other engines."""
    query = (
        select(ContractReport)
        .where(ContractReport.rules_digest == digest(contract, engines=False))
        .order_by((ContractReport.digest == digest(contract)).desc(), ContractReport.id.desc())
    )
    report = session.scalar(query.limit(1))
    if report is None:
        return "none", None
    if report.digest != digest(contract):
        return "stale", report
    return report.verdict, report


def latest_by(session: Session, author: str) -> ContractVersion | None:
    theirs = select(ContractVersion).where(ContractVersion.author == author)
    return session.scalar(theirs.order_by(ContractVersion.version.desc()).limit(1))


def find_version(session: Session, version: int) -> ContractVersion:
    row = session.get(ContractVersion, version)
    if row is None:
        raise NotFound("contract version", str(version))
    return row


def _add(
    session: Session,
    caller: Caller,
    request: ApplyRequest | RollbackRequest,
    row: ContractVersion,
    contract: Contract,
) -> Applied:
    live = live_version(session)
    row.version, row.document = live.version + 1, contract.model_dump()
    row.author = f"{request.author} ({caller.name})" if request.author else caller.name
    row.reason = request.reason
    row.applied_at = now(session)
    session.add(row)
    action = "contract.apply" if row.restores is None else "contract.rollback"
    detail = f"{'Forced. ' if row.forced else ''}{row.reason}".strip()
    record(session, caller, action, str(row.version), detail or None)
    return Applied(version=row.version, changes=differences(contract_of(live), contract))


def _check_base(live: ContractVersion, base_version: int) -> None:
    if live.version != base_version:
        raise Conflict(
            f"Version {live.version}, by {live.author}, is live now, and you started from "
            f"{base_version}. Nothing was changed: see `slackwater contract history`.",
            code="version_conflict",
        )


def _misfits(session: Session, text: str, contract: Contract, live: ContractVersion) -> list[Fault]:
    unfinished, backends = batches_by_class(session), backend_names(session)
    return locate(text, conflicts(contract, unfinished, backends, live.version))
