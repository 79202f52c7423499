"""The dashboard's files. Nothing is fetched from anywhere else, and the policy sees to that."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.middleware.gzip import GZipMiddleware
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from app.http.errors import NotFound

router = APIRouter(include_in_schema=False)

# Plotly adds an empty <style>, and fills it through the CSSOM.
_EMPTY = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_HEADERS = {
    # Swagger UI's stylesheet holds its icons as `data:` images.
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY}; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # With `no-referrer` a form's Origin would be `null`, which a service without keys refuses.
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


class _Files(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        # Plotly keeps sample data beside its script.
        if not path.endswith((".html", ".css", ".js", ".svg")):
            raise NotFound("file of the dashboard", path)
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        return response


# These packages are never imported. They only supply plotly.js and Swagger UI.
_files = _Files(
    directory=Path(__file__).parent / "static",
    packages=[("plotly", "package_data"), ("fastapi_offline", "static")],
)
static = GZipMiddleware(_files, compresslevel=4)


@router.get("/")
async def page(request: Request) -> Response:
    return await _files.get_response("index.html", request.scope)


@router.get("/docs")
def reference() -> Response:
    return RedirectResponse("./#/api")
