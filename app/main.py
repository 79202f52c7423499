"""The job API: all routes in one application, and the server that runs it."""

import asyncio
import socket
from contextlib import closing
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import cast

import uvicorn
from fastapi import APIRouter, FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from app.access import endpoints as audit
from app.access.auth import LocalOnly
from app.access.peers import Peer
from app.access.rate import CallRates
from app.batches import endpoints as batches
from app.batches import operator_endpoints as tenants
from app.contract import endpoints as contract
from app.dashboard import assets, tables
from app.dashboard import endpoints as dashboard
from app.experiment import endpoints as proofs
from app.files import endpoints as files
from app.fleet import endpoints as backends
from app.flex import endpoints as flex
from app.flex.service import FlexService
from app.history import endpoints as history
from app.http.multipart import upload_turns
from app.http.replies import shape_replies
from app.http.shapes import ErrorReply
from app.http.small_bodies import SmallBodies
from app.infra.services import Services
from app.infra.sockets import allow_many_connections
from app.inputs.check import endpoints as check
from app.keys import endpoints as keys
from app.observability import endpoints as monitoring
from app.settings import Settings
from app.webhooks import endpoints as webhooks

# Each connection may hold this much before its caller is known.
_MAX_HEAD_BYTES = 64 * 1024
_WORKED_EXAMPLE = """\
To run a batch, write one request on each line of `requests.jsonl`:

```json
{"custom_id": "a", "body": {"model": "my-model", "messages": [{"role": "user", "content": "Hi"}]}}
```

Upload the file, and create a batch with the `id` in the reply. Ask for the batch until its `status`
is `completed`, and then download its `output_file_id`:

```sh
URL=http://127.0.0.1:8080
curl $URL/v1/files -F purpose=batch -F file=@requests.jsonl
curl $URL/v1/batches -H 'Content-Type: application/json' -d '{"input_file_id": "file-..."}'
curl $URL/v1/batches/batch_...
curl $URL/v1/files/file-.../content
```

Once the service has keys, add `-H "Authorization: Bearer $KEY"`. This reference is also at
[openapi.json](openapi.json).
"""


@cache
def _routes() -> APIRouter:
    """FastAPI takes a quarter of a second to prepare them, so all applications share them."""
    refused = {"model": ErrorReply, "description": "The request was refused."}
    router = APIRouter(responses={"4XX": refused})
    # Routes are tried in order, and those of flex are called most.
    for_users = (flex, files, batches, check, webhooks)
    for_operators = (backends, tenants, contract, history, proofs, keys, audit, monitoring)
    for subject in (*for_users, *for_operators, dashboard, tables, assets):
        router.include_router(subject.router)
    return router


def create_app(services: Services) -> FastAPI:
    app = FastAPI(
        title="Slackwater",
        summary="OpenAI's Batch API and flex tier, run in the slack of a vLLM server.",
        description=_WORKED_EXAMPLE,
        version=version("slackwater"),
        # FastAPI's own pages load their scripts from a CDN. The dashboard serves `/docs`.
        docs_url=None,
        redoc_url=None,
    )
    app.state.services = services
    app.state.flex = FlexService(services.settings, services.db, services.broker)
    app.state.call_rates = CallRates(services.settings.max_calls_per_minute)
    app.state.tenants_read_at = {}
    app.state.upload_turns = upload_turns()
    app.routes.extend(_routes().routes)
    app.mount("/dashboard/static", assets.static)
    # A request passes these from the last to the first.
    app.add_middleware(SmallBodies)
    app.add_middleware(LocalOnly, services=services)
    shape_replies(app)
    app.add_middleware(flex.with_links, flex=app.state.flex)
    return app


class _Connection(HttpToolsProtocol):
    """It tells the application who its client is, and bounds each request's head."""

    _head_bytes, _in_head = 0, True

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, "peer": Peer.of(transport.get_extra_info)}

    def data_received(self, data: bytes) -> None:
        # Uvicorn's quicker parser would keep a request's line and headers whatever their size.
        self._head_bytes += len(data) * self._in_head
        super().data_received(data)
        if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than {_MAX_HEAD_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes, self._in_head = 0, False
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_head = True
        super().on_message_complete()


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Uvicorn would wait for the flex requests, and then answer each with a bare 500.
        await cast(FastAPI, self.config.app).state.flex.close()
        await super().shutdown(sockets)


def run_api(settings: Settings, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT."""
    allow_many_connections()
    settings = replace(settings, port=listener.getsockname()[1])
    with closing(Services.open(settings)) as services:
        config = uvicorn.Config(
            create_app(services),
            http=_Connection,
            # An upgrade would hand the connection to a protocol that does not know its client.
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            # Longer than clients keep an idle connection, so that it is they who close it.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=2,
        )
        _Server(config).run([listener])
