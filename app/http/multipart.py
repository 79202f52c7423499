"""Multipart forms, read as they arrive.

FastAPI's own forms spool the whole body to a temporary folder, before the caller is even known.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.concurrency import run_in_threadpool

from app.http.bodies import announced_bytes, unless_silent
from app.http.errors import ApiError, InvalidRequest
from app.infra.storage import CHUNK_BYTES

# For all but the file: boundaries, headers and the other fields.
_MAX_OVERHEAD_BYTES = 64 * 1024
# A large file holds some megabytes on its way to the store, so only so many of a tenant's are read
# at once. The others wait unread, which costs their clients nothing but time.
_SMALL_FILE_BYTES = 64 * 1024
_LARGE_FILES_AT_ONCE = 8


@dataclass(slots=True)
class Form:
    fields: dict[str, str] = field(default_factory=dict)
    filename: str = "upload"


def upload_turns() -> defaultdict[str, asyncio.Semaphore]:
    """By tenant, for the application's state."""
    return defaultdict(lambda: asyncio.Semaphore(_LARGE_FILES_AT_ONCE))


@asynccontextmanager
async def received_form(
    request: Request, tenant: str, file_field: str, write: Callable[[bytes], None], max_bytes: int
) -> AsyncIterator[Form]:
    """Pass the content of `file_field` to `write`, in a thread, and give the other fields.

    The upload keeps its turn until the block ends, so finish writing it there.
    """
    is_small = 0 < announced_bytes(request.headers) <= _SMALL_FILE_BYTES
    async with nullcontext() if is_small else request.app.state.upload_turns[tenant]:
        yield await _receive(request, file_field, write, max_bytes)


async def _receive(
    request: Request, file_field: str, write: Callable[[bytes], None], max_bytes: int
) -> Form:
    kind, parameters = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
        raise InvalidRequest(f"Send multipart/form-data with a `{file_field}` field.")
    if announced_bytes(request.headers) > max_bytes + _MAX_OVERHEAD_BYTES:
        raise _too_large(file_field, max_bytes)

    try:
        reader = _FormReader(parameters[b"boundary"], file_field)
        received = 0
        async for chunk in unless_silent(request.stream()):
            reader.parser.write(chunk)
            received += len(chunk)
            if reader.file_bytes > max_bytes:
                raise _too_large(file_field, max_bytes)
            if received - reader.file_bytes > _MAX_OVERHEAD_BYTES:
                raise InvalidRequest(f"The form is too large. Content belongs in `{file_field}`.")
            if len(reader.content) >= CHUNK_BYTES:
                await run_in_threadpool(write, _take(reader.content))
    except FormParserError as error:
        raise InvalidRequest(f"The multipart form is malformed: {error}") from error
    if not reader.complete:
        raise InvalidRequest("The multipart form ends before its closing boundary.")
    if not reader.has_file:
        raise InvalidRequest(f"The form has no `{file_field}` field.", param=file_field)
    await run_in_threadpool(write, _take(reader.content))
    return reader.form


def _too_large(file_field: str, max_bytes: int) -> ApiError:
    message = f"The content is larger than the limit of {max_bytes:,} bytes."
    return ApiError(413, message, code="file_too_large", param=file_field)


class _FormReader:
    def __init__(self, boundary: bytes, file_field: str) -> None:
        self.form, self.content, self.file_bytes = Form(), bytearray(), 0
        self.has_file = self.complete = False
        self._file_field = file_field
        # These are of the part that is being read.
        self._name = ""
        self._headers: dict[bytes, bytes] = {}
        self._header_name, self._value = bytearray(), bytearray()
        self.parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._headers.clear,
                "on_header_field": lambda data, at, end: self._header_name.extend(data[at:end]),
                "on_header_value": lambda data, at, end: self._value.extend(data[at:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_content,
                "on_part_data": self._add_content,
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

    def _end_header(self) -> None:
        self._headers[_take(self._header_name).lower()] = _take(self._value)

    def _begin_content(self) -> None:
        _, parameters = parse_options_header(self._headers.get(b"content-disposition"))
        self._name = _text(parameters.get(b"name", b""))
        if self._name == self._file_field:
            if self.has_file:
                raise InvalidRequest(f"The form has two `{self._name}` fields.", param=self._name)
            self.has_file = True
            self.form.filename = _text(parameters.get(b"filename", b"")) or self.form.filename

    def _add_content(self, data: bytes, start: int, end: int) -> None:
        if self._name == self._file_field:
            self.content += data[start:end]
            self.file_bytes += end - start
        else:
            self._value += data[start:end]

    def _end_part(self) -> None:
        if self._name != self._file_field:
            self.form.fields[self._name] = _text(_take(self._value))

    def _end(self) -> None:
        self.complete = True


def _take(buffer: bytearray) -> bytes:
    taken = bytes(buffer)
    buffer.clear()
    return taken


def _text(raw: bytes) -> str:
    """PostgreSQL refuses NUL."""
    return raw.decode(errors="replace").replace("\0", "\ufffd")
