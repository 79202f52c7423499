from typing import Annotated, Any

from fastapi import APIRouter, Query

from app.access.auth import Operator
from app.backends.repository import list_backends
from app.contract import versions, views
from app.contract.document import json_schema
from app.contract.live import live_contract
from app.contract.reports import Report
from app.contract.schemas import (
    Applied,
    ApplyRequest,
    Candidate,
    Comparison,
    History,
    LearnedCosts,
    ReportRequest,
    RollbackRequest,
    VersionDetail,
)
from app.http.dependencies import ServicesDep

router = APIRouter(prefix="/slackwater/v1/contract", tags=["Contract"])

VersionQuery = Annotated[int | None, Query(ge=0, lt=2**31)]


@router.get("")
def show_contract(
    services: ServicesDep, _: Operator, version: VersionQuery = None
) -> VersionDetail:
    """The live version, or an earlier one, with its evidence and in plain words."""
    return views.show(services, version)


@router.get("/schema")
def contract_schema(_: Operator) -> dict[str, Any]:
    """The JSON Schema of the document."""
    return json_schema()


@router.get("/history")
def contract_history(
    services: ServicesDep,
    _: Operator,
    after: VersionQuery = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> History:
    """Versions, the newest first."""
    return views.history(services, after, limit)


@router.post("/diff")
def diff_contract(services: ServicesDep, _: Operator, candidate: Candidate) -> Comparison:
    """What applying this text would change, or why it would be refused."""
    return versions.compare(services.db, candidate.text)


@router.post("/apply")
def apply_contract(services: ServicesDep, caller: Operator, request: ApplyRequest) -> Applied:
    """Store a new version, which takes effect within two seconds."""
    applied = versions.apply(services.db, caller, request)
    live_contract(services).refresh()
    return applied


@router.post("/rollback")
def roll_back_contract(
    services: ServicesDep, caller: Operator, request: RollbackRequest
) -> Applied:
    """Store an earlier version as the newest."""
    applied = versions.roll_back(services.db, caller, request)
    live_contract(services).refresh()
    return applied


@router.get("/validate")
def validation_costs(services: ServicesDep, _: Operator) -> LearnedCosts:
    """The engines' costs, for `slackwater contract validate` to simulate."""
    with services.db.read() as session:
        return LearnedCosts(backends={row.name: row.learned for row in list_backends(session)})


@router.post("/validate")
def store_report(services: ServicesDep, caller: Operator, request: ReportRequest) -> Report:
    """Judge the figures of a validation run against the contract's bounds, and keep the report."""
    return versions.store_report(services.db, caller, request)
