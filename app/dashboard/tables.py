"""Turns an uploaded CSV file into a file of requests, as the SDK does on a user's machine."""

import re
import threading
from collections import Counter
from functools import partial
from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, Field

from app.access.audit import record
from app.access.auth import Authenticated
from app.files.models import Conversion
from app.files.quotas import check_storage
from app.files.repository import get_file
from app.files.service import Draft
from app.http.dependencies import ServicesDep
from app.http.errors import ApiError, InvalidRequest
from app.http.shapes import Name
from slackwater._inputs import Template, write_requests
from slackwater._tables.csv_files import CsvTable

router = APIRouter(prefix="/dashboard", include_in_schema=False)

# The work is done in the API's own process, while the browser waits.
MAX_TABLE_BYTES = 32 * 1024**2
_MAX_REQUEST_BYTES = 8 * MAX_TABLE_BYTES
_MAX_PROMPT_BYTES = 2 * MAX_TABLE_BYTES
_PLACEHOLDER = re.compile(r"\{[^{}]*\}")
_conversions = threading.BoundedSemaphore(1)
_ELSEWHERE = "Submit it with `slackwater submit FILE --prompt`."
_TOO_LARGE = f"The prompts may come to more than {_MAX_REQUEST_BYTES >> 20} MB. {_ELSEWHERE}"


class TablePrompt(BaseModel):
    file_id: Name
    prompt: Annotated[str, Field(min_length=1)]
    model: Name | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None


class Requests(BaseModel):
    file_id: str
    metadata: dict[str, str]


@router.post("/table")
def table_to_requests(form: TablePrompt, services: ServicesDep, caller: Authenticated) -> Requests:
    with services.db.read() as session:
        file = get_file(session, caller.tenant, form.file_id)
    if file.bytes > MAX_TABLE_BYTES:
        raise InvalidRequest(f"The table is larger than {MAX_TABLE_BYTES >> 20} MB. {_ELSEWHERE}")
    # One cell may be nearly the whole file, and its prompt is built in memory.
    repeats = max(Counter(_PLACEHOLDER.findall(form.prompt)).values(), default=1)
    if repeats * file.bytes > _MAX_PROMPT_BYTES:
        raise InvalidRequest(
            f"The prompt repeats a column too often for so large a table. {_ELSEWHERE}"
        )
    params = form.model_dump(include={"model", "max_tokens"}, exclude_none=True)
    if not _conversions.acquire(blocking=False):
        raise ApiError(429, "Another table is being read. Try again shortly.", code="busy")
    try:
        with Draft(services, caller.tenant) as draft:
            table = CsvTable(partial(services.storage.open, file.key), file.filename)
            template = Template(params, prompt=form.prompt)
            metadata = write_requests(table, template, None, partial(_write, draft))
            draft.finish()
            with services.db.write() as session:
                check_storage(session, caller, draft.size)
                made = draft.publish(session, f"{file.filename[:240]}.jsonl", "batch", None)
                # The table may have been deleted while it was being read.
                get_file(session, caller.tenant, file.id, lock=True)
                session.add(Conversion(file_id=made.id, table_id=file.id))
                record(session, caller, "file.upload", made.id)
    except ValueError as error:
        raise InvalidRequest(str(error)) from error
    finally:
        _conversions.release()
    return Requests(file_id=made.id, metadata=metadata)


def _write(draft: Draft, line: bytes) -> None:
    if draft.size + len(line) > _MAX_REQUEST_BYTES:
        raise InvalidRequest(_TOO_LARGE)
    draft.write(line)
