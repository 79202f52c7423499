from typing import Annotated

from fastapi import APIRouter, Query

from app.access.auth import Authenticated
from app.history.report import impact_report
from app.history.schemas import ImpactReport
from app.http.dependencies import ServicesDep

router = APIRouter(tags=["Report"])

Since = Annotated[str, Query(max_length=64, description="Such as `24h` or `7d`, up to 400 days.")]


@router.get("/slackwater/v1/report")
def report(services: ServicesDep, caller: Authenticated, since: Since = "24h") -> ImpactReport:
    """What batch work gained, and what it cost chat. An ordinary key gets its tenant's usage."""
    with services.db.read() as session:
        return impact_report(session, since, None if caller.operator else caller.tenant)
