"""The API's door: `Authenticated` and `Operator` for routes, and a keyless service's guards."""

from typing import Annotated

import click
from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.types import ASGIApp, Receive, Scope, Send

from app.access.caller import LOCAL_CALLER, Caller
from app.access.key_lookup import callers_by_hash, has_keys, hash_secret
from app.access.local import is_loopback, keyless_refusal
from app.access.models import ApiKey
from app.access.peers import IN_PROCESS, Peer
from app.http.dependencies import ServicesDep
from app.http.errors import ApiError, Unauthenticated
from app.infra.services import Services

_SHORTEST_EXPOSED_KEY = 16
_BEARER = HTTPBearer(auto_error=False, description="Needed once the service has any key.")


def authenticate(
    services: ServicesDep,
    credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)],
) -> Caller:
    operator_key = services.settings.operator_key
    with services.db.read() as session:
        if not has_keys(session, operator_key):
            return LOCAL_CALLER
        hashed = hash_secret(credentials.credentials) if credentials else ""
        caller = callers_by_hash(session, operator_key, ApiKey.secret_hash == hashed).get(hashed)
    if caller is None:
        raise Unauthenticated
    return caller


async def _within_rate(
    request: Request, caller: Annotated[Caller, Depends(authenticate)]
) -> Caller:
    request.app.state.call_rates.count(caller)
    return caller


Authenticated = Annotated[Caller, Depends(_within_rate)]


async def _require_operator(caller: Authenticated) -> Caller:
    if not caller.operator:
        raise ApiError(403, "This needs an operator's key.", code="operator_key_required")
    return caller


Operator = Annotated[Caller, Depends(_require_operator)]


class ListenRefused(click.ClickException):
    pass


def check_listen(services: Services, host: str) -> None:
    """Call it before binding to `host`."""
    if is_loopback(host):
        return
    if _is_open(services):
        raise ListenRefused(
            f"With no API keys Slackwater listens on loopback only, not on {host!r}. Set "
            "SLACKWATER_OPERATOR_KEY to a long random secret, or start on loopback and run "
            "`slackwater keys create NAME --operator`."
        )
    if 0 < len(services.settings.operator_key or "") < _SHORTEST_EXPOSED_KEY:
        raise ListenRefused(
            f"SLACKWATER_OPERATOR_KEY needs {_SHORTEST_EXPOSED_KEY} characters or more "
            f"before Slackwater listens on {host!r}."
        )


def peer_of(request: Request) -> Peer:
    """The server puts it in the state of each connection."""
    return getattr(request.state, "peer", IN_PROCESS)


class LocalOnly:
    """Middleware that, until there is a key, refuses all but the user who started the service."""

    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._services = services
        self._is_open = True  # Keys are revoked and never deleted, so this turns false for good.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._is_open:
            request = Request(scope)
            if refusal := keyless_refusal(peer_of(request), request.headers):
                self._is_open = await run_in_threadpool(_is_open, self._services)
                if self._is_open:
                    raise refusal
        await self._app(scope, receive, send)


def _is_open(services: Services) -> bool:
    with services.db.read() as session:
        return not has_keys(session, services.settings.operator_key)
