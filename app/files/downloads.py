"""A file's content over HTTP, whole or from where a broken download stopped."""

import re
from urllib.parse import quote

from fastapi.responses import StreamingResponse

from app.files.models import File
from app.http.errors import ApiError
from app.infra.storage import Storage

_ONE_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")


def download(
    storage: Storage, file: File, wanted: str | None, if_range: str | None
) -> StreamingResponse:
    # A file never changes, so its id identifies its content.
    etag = f'"{file.id}"'
    span = _span(wanted, file.bytes) if wanted and if_range in (None, etag) else None
    start, end = span or (0, file.bytes)
    headers = {
        "Accept-Ranges": "bytes",
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
        "Content-Length": str(end - start),
        "ETag": etag,
        "X-Content-Type-Options": "nosniff",
    }
    if span:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{file.bytes}"
    content = storage.stream(file.key, start, end)
    return StreamingResponse(content, 206 if span else 200, headers, "application/octet-stream")


def _span(header: str, size: int) -> tuple[int, int] | None:
    """None for anything but one well-formed range, which HTTP lets a server answer in full."""
    match = _ONE_RANGE.fullmatch(header.strip())
    first, last = match.groups() if match else ("", "")
    if not (first or last) or (first and last and int(last) < int(first)):
        return None
    if first:
        start, end = int(first), min(int(last) + 1, size) if last else size
    else:
        start, end = max(size - int(last), 0), size
    if start >= size:
        message = f"The range lies outside the file, which has {size} bytes."
        raise ApiError(416, message, headers={"Content-Range": f"bytes */{size}"})
    return start, end
