"""What the dashboard still calls, until it has moved to `app.ledger.results`."""

from typing import Any

from app.infra.services import Services
from app.ledger.models import Batch
from app.ledger.results import Order, first_body, read_results


def read_bodies(services: Services, batch: Batch, *_: object) -> list[dict[str, Any]]:
    return [body] if (body := first_body(services, batch)) else []


def read_prompts(
    services: Services, batch: Batch, order: Order, start: int, count: int
) -> list[str | None]:
    return [row.prompt for row in read_results(services, batch, order, start, count, True)[0]]
