"""What routes can ask FastAPI for."""

from typing import Annotated

from fastapi import Depends, Request

from app.infra.services import Services


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


ServicesDep = Annotated[Services, Depends(_services)]
