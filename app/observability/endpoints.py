"""For load balancers, supervisors and Prometheus."""

from typing import Literal

from fastapi import APIRouter, Response
from prometheus_client import generate_latest
from pydantic import BaseModel, Field

from app.access.auth import Authenticated
from app.http.dependencies import ServicesDep
from app.http.errors import ApiError
from app.observability.health import ESSENTIAL, check_parts
from app.observability.metrics import scrape

router = APIRouter(tags=["Health"])

_TEXT_FORMAT = "text/plain; version=0.0.4"


class Readiness(BaseModel):
    status: Literal["ready"] = "ready"
    down: list[str] = Field(description="Any of `broker`, `workers` and `backends`.")


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The process is alive."""
    return {"status": "ok"}


@router.get("/readyz")
def readiness(services: ServicesDep) -> Readiness:
    """Work can be accepted. That takes only the database and the file store, or else a 503."""
    down = sorted(part for part, up in check_parts(services).items() if not up)
    if any(part in ESSENTIAL for part in down):
        raise ApiError(503, f"Unavailable or full: {', '.join(down)}.", code="not_ready")
    return Readiness(down=down)


@router.get("/metrics", include_in_schema=False)
def metrics(services: ServicesDep, caller: Authenticated) -> Response:
    """Any total would tell one tenant of another, so only an operator's key sees those."""
    tenant = None if caller.operator else caller.tenant
    return Response(generate_latest(scrape(services, tenant)), media_type=_TEXT_FORMAT)
