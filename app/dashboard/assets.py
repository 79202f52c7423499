"""The dashboard's files. Nothing is fetched from anywhere else, and the policy sees to that."""

import gzip
import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from app.http.errors import NotFound

router = APIRouter(include_in_schema=False)

_STATIC = Path(__file__).parent / "static"
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Plotly adds an empty <style>, and fills it through the CSSOM.
_EMPTY = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY}; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # With `no-referrer` a form's Origin would be `null`, which a service without keys refuses.
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
    "Vary": "Accept-Encoding",
}


@router.get("/")
def page(request: Request) -> Response:
    return asset("index.html", request)


@router.get("/docs")
def reference() -> Response:
    return RedirectResponse("./#/api")


@router.get("/dashboard/static/{name:path}")
def asset(name: str, request: Request) -> Response:
    path = _files().get(name)
    if path is None:
        raise NotFound("file of the dashboard", name)
    packed, etag = _packed(path, path.stat().st_mtime_ns)
    headers, kind = {**_HEADERS, "ETag": etag}, _TYPES[path.suffix]
    if request.headers.get("if-none-match") == etag:
        return Response(status_code=304, headers=headers)
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(packed, headers={**headers, "Content-Encoding": "gzip"}, media_type=kind)
    return Response(path.read_bytes(), headers=headers, media_type=kind)


@cache
def _files() -> dict[str, Path]:
    own = (path for path in _STATIC.rglob("*") if path.suffix in _TYPES)
    files = {path.relative_to(_STATIC).as_posix(): path for path in own}
    # Found without importing it, since only its copy of plotly.js is used.
    if (plotly := find_spec("plotly")) and plotly.origin:
        files["plotly.min.js"] = Path(plotly.origin).parent / "package_data" / "plotly.min.js"
    return files


@cache
def _packed(path: Path, _modified_at: int) -> tuple[bytes, str]:
    content = path.read_bytes()
    return gzip.compress(content, 4), f'W/"{hashlib.sha256(content).hexdigest()[:32]}"'
