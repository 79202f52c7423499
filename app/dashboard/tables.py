"""Turns an uploaded table into a file of requests, as the SDK does on a user's machine."""

import re
from collections import Counter
from functools import partial
from itertools import islice
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from app.access.audit import record
from app.access.auth import Authenticated
from app.access.caller import Caller
from app.backends.repository import served_models
from app.dashboard.answers import ENCODING_KEY, SHEET_KEY, excerpt
from app.dashboard.uploads import ELSEWHERE, ENCODINGS, MAX_TABLE_BYTES, open_upload, reading_tables
from app.files.models import Conversion, File
from app.files.quotas import check_storage
from app.files.repository import get_file
from app.files.service import Draft
from app.http.dependencies import ServicesDep
from app.http.errors import InvalidRequest
from app.http.shapes import Name
from app.infra.services import Services
from app.inputs.reading import ServedModels
from slackwater._shared.reading.problems import Refusal
from slackwater._shared.requests.inputs import Template, write_requests
from slackwater._shared.requests.rows import Write
from slackwater._shared.tables.cells import cell_text

router = APIRouter(prefix="/dashboard", include_in_schema=False)

_MAX_REQUEST_BYTES = 8 * MAX_TABLE_BYTES
_PLACEHOLDER = re.compile(r"\{[^{}]*\}")
_ROWS_SHOWN, _COLUMNS_SHOWN, _CHARACTERS_SHOWN = 5, 50, 200


class UploadedTable(BaseModel):
    file_id: Name
    sheet: Name | None = None
    encoding: Name | None = None


class Preview(BaseModel):
    filename: str
    encodings: dict[str, str] = ENCODINGS
    sheets: list[str] = []
    sheet: str | None = None
    columns: list[str] = []
    rows: list[list[str]] = []
    row_count: int = 0
    problem: str | None = None
    """Why it cannot be read in this way. Another sheet or encoding may do."""


class AnswerField(BaseModel):
    name: Name
    kind: Literal["string", "choice", "boolean", "integer", "number"]
    choices: Annotated[list[Name], Field(max_length=200)] = []


class Question(UploadedTable):
    prompt: Annotated[str, Field(min_length=1)]
    model: Name | None = None
    max_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    fields: Annotated[list[AnswerField], Field(max_length=50)] = []
    first: Annotated[int, Field(ge=1, lt=2**31)] | None = None


class ConvertedTable(BaseModel):
    file_id: str
    metadata: dict[str, str]


@router.post("/table/preview")
def preview(form: UploadedTable, services: ServicesDep, caller: Authenticated) -> Preview:
    """It reads every row, so that a fault far down is found before anyone writes a prompt."""
    with services.db.write() as session:
        file = get_file(session, caller.tenant, form.file_id)
        record(session, caller, "file.download", file.id)
    found = Preview(filename=file.filename, sheet=form.sheet)
    read = partial(open_upload, services.storage, file, encoding=form.encoding)
    with reading_tables():
        try:
            table = read(sheet=None)
            found.sheets, found.sheet = list(table.sheets), form.sheet or table.sheet
            if found.sheet:
                table = read(sheet=found.sheet)
            rows, shown = table.rows(table.columns), table.columns[:_COLUMNS_SHOWN]
            found.columns = table.columns
            found.rows = [
                [excerpt(cell_text(row.get(name)), _CHARACTERS_SHOWN) for name in shown]
                for row in islice(rows, _ROWS_SHOWN)
            ]
            found.row_count = len(found.rows) + sum(1 for _ in rows)
            if not found.rows:
                found.problem = "The table has no rows below its header."
        except ValueError as error:
            found.problem = str(error)
    return found


@router.post("/table/check")
def check_question(form: Question, services: ServicesDep, caller: Authenticated) -> None:
    """Refuse what a conversion would refuse at its first row."""
    with services.db.read() as session:
        file = get_file(session, caller.tenant, form.file_id)
    with reading_tables():
        _convert(services, caller, file, form.model_copy(update={"first": 1}), len)


@router.post("/table")
def table_to_requests(
    form: Question, services: ServicesDep, caller: Authenticated
) -> ConvertedTable:
    with services.db.read() as session:
        file = get_file(session, caller.tenant, form.file_id)
    with reading_tables(), Draft(services, caller.tenant) as draft:
        metadata = _convert(services, caller, file, form, partial(_write, draft))
        draft.finish()
        name = f"{file.filename[:230]}{' (trial)' if form.first else ''}.jsonl"
        with services.db.write() as session:
            check_storage(session, caller, draft.size)
            made = draft.publish(session, name, "batch", None)
            # The table may have been deleted while it was being read.
            get_file(session, caller.tenant, file.id, lock=True)
            session.add(Conversion(file_id=made.id, table_id=file.id))
            record(session, caller, "file.upload", made.id)
    reading = {SHEET_KEY: form.sheet, ENCODING_KEY: form.encoding}
    metadata |= {key: value for key, value in reading.items() if value}
    return ConvertedTable(file_id=made.id, metadata=metadata)


def _convert(
    services: Services, caller: Caller, file: File, form: Question, write: Write
) -> dict[str, str]:
    _check_model(services, caller, form.model)
    options = form.model_dump(include={"model", "max_tokens"}, exclude_none=True)
    if form.fields:
        options["response_format"] = _schema(form.fields)
    repeats = max(Counter(_PLACEHOLDER.findall(form.prompt)).values(), default=1)
    table = open_upload(
        services.storage, file, sheet=form.sheet, encoding=form.encoding, repeats=repeats
    )
    return write_requests(table, Template.of(options, form.prompt), form.first, write)


def _check_model(services: Services, caller: Caller, model: str | None) -> None:
    """Or the batch would fail, and blame the lines of a file that the user never saw."""
    with services.db.read() as session:
        roots = served_models(session)
    models = ServedModels(roots, services.settings.model_aliases, caller.models, roots)
    try:
        if roots:
            models.resolve(model)
    except Refusal as refusal:
        raise InvalidRequest(refusal.message, param="model") from refusal


def _schema(fields: list[AnswerField]) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for field in fields:
        if field.name in properties:
            raise ValueError(f"Two of the new columns are named {field.name!r}.")
        if field.kind != "choice":
            properties[field.name] = {"type": field.kind}
        elif len(choices := list(dict.fromkeys(field.choices))) < 2:
            raise ValueError(f"Give {field.name!r} two or more choices, with commas between them.")
        else:
            # The model is shown only a schema that has a description, and has to see its choices.
            told = "The choice that fits best."
            properties[field.name] = {"type": "string", "enum": choices, "description": told}
    return {"type": "object", "properties": properties}


def _write(draft: Draft, line: bytes) -> None:
    if draft.size + len(line) > _MAX_REQUEST_BYTES:
        most = _MAX_REQUEST_BYTES >> 20
        raise InvalidRequest(f"The prompts may come to more than {most} MB. {ELSEWHERE}")
    draft.write(line)
