"""The ways to get a `Job`: from requests, from a table, or from the service."""

import re
from collections.abc import Mapping
from typing import Any

from slackwater._http.connection import Connection
from slackwater._http.errors import SlackwaterError, ignoring
from slackwater._http.lines import read_status
from slackwater._jobs.creation import BatchOptions, find_named
from slackwater._jobs.deadline import Deadline
from slackwater._jobs.following import Follower
from slackwater._jobs.job import Job, start_job
from slackwater._shared.requests.inputs import Template
from slackwater._shared.requests.source import Source
from slackwater._shared.results.schema import AnswerSchema
from slackwater._shared.results.status import Status, parse_status
from slackwater._shared.tables.opening import open_table
from slackwater._shared.tables.prompts import Prompt

_LARGEST_PAGE = 100


def submit_batch(
    requests: Source,
    /,
    *,
    model: str | None = None,
    endpoint: str | None = None,
    queue_class: str | None = None,
    name: str | None = None,
    deadline: Deadline | None = None,
    completion_window: str | None = None,
    until_valid: int = 0,
    metadata: Mapping[str, str] | None = None,
    first: int | None = None,
    group_prefixes: bool = False,
    base_url: str | None = None,
    api_key: str | None = None,
    **params: Any,
) -> Job:
    """Upload requests and start a batch of them.

    Args:
        requests: A path, an open file, or an iterable of request lines, bare bodies, lists of
            messages or prompts. A row without a `custom_id` gets its index: "0", "1" and so on.
        model: For each row that names none.
        endpoint: The route, such as `/v1/embeddings`. By default the first row decides, and
            prompts go to chat.
        queue_class: Such as `review`, `batch` or `background`.
        name: Yours to choose, and unique. Submitting the same requests under the same name again
            attaches to the batch that is there, so a script can simply be run again. Other
            requests take the name over, once that batch has ended.
        deadline: When the results are needed: a datetime with a time zone, a timedelta, or a text
            such as `09:00`, `09:00 Europe/Berlin` or `8h`. Missing it loses nothing.
        completion_window: After this long, such as `30m` or `7d`, what is unfinished expires. By
            default that is in 24 hours, or 24 hours after the deadline.
        until_valid: Retry invalid answers up to so many times, while the job is waited for.
        metadata: Kept with the batch.
        first: Submit only so many rows, to try them.
        group_prefixes: Run requests that begin alike one after another, so that the engine
            computes what they share once. Results stay in input order.
        base_url: The service. By default `SLACKWATER_URL`, or else `http://127.0.0.1:8080`.
        api_key: By default `SLACKWATER_API_KEY`.
        **params: Added to each body that lacks them, such as `max_tokens=100`. With a pydantic
            class as `response_format`, each result has an instance as its `parsed`.
    """
    options = BatchOptions(
        queue_class, name, deadline, completion_window, until_valid, metadata, first, group_prefixes
    )
    template = Template.of({"model": model, "endpoint": endpoint, **params})
    return start_job(Connection(base_url, api_key), requests, template, options)


def submit_table(
    table: Any,
    prompt: Prompt,
    *,
    system: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    model: str | None = None,
    endpoint: str | None = None,
    queue_class: str | None = None,
    name: str | None = None,
    deadline: Deadline | None = None,
    completion_window: str | None = None,
    until_valid: int = 0,
    metadata: Mapping[str, str] | None = None,
    first: int | None = None,
    group_prefixes: bool = False,
    base_url: str | None = None,
    api_key: str | None = None,
    **params: Any,
) -> Job:
    """Start a batch with one request for each row. `Job.to_table` adds the answers to the rows.

    Args:
        table: A pandas, Polars or Arrow table, a list of dicts, or a file, folder, glob or URL of
            Parquet, CSV, TSV, JSONL or .xlsx.
        prompt: A template that names columns in braces, such as `"Classify: {text}"`. Or a
            function from a row, as a dict, to a prompt, a list of messages or a body.
            `{photo|image}` sends that column as an image.
        encoding: Of a text file that is not UTF-8, such as `cp1252` or `utf-16`.
        sheet: Of a workbook in which several sheets have the prompt's columns.
        system: The system prompt, which is the same for all rows.
        **params: Added to each body. `response_format` takes a pydantic class or a JSON Schema,
            and each of its fields becomes a column.

    The other arguments are those of `submit_batch`.
    """
    options = BatchOptions(
        queue_class, name, deadline, completion_window, until_valid, metadata, first, group_prefixes
    )
    rows = open_table(table, encoding=encoding, sheet=sheet)
    template = Template.of(
        {"model": model, "endpoint": endpoint, "system": system, **params}, prompt
    )
    return start_job(Connection(base_url, api_key), rows, template, options)


def get_batch(
    id_or_name: str,
    *,
    response_format: Any = None,
    base_url: str | None = None,
    api_key: str | None = None,
) -> Job:
    """Attach to a batch by its id, or by the name that it was submitted under.

    With the batch's pydantic class as `response_format`, results have their `parsed`.
    """
    schema = AnswerSchema.of(response_format) if response_format else None
    connection, status = Connection(base_url, api_key), None
    if re.fullmatch(r"batch_\w+", id_or_name):
        with ignoring(404):
            status = read_status(connection, id_or_name)
    if not (status := status or find_named(connection, id_or_name)):
        raise SlackwaterError(f"No batch has the id or name {id_or_name!r}.", 404)
    return Job(status.id, connection, Follower(connection, schema), Template({}, schema=schema))


def list_batches(
    limit: int = 20, *, base_url: str | None = None, api_key: str | None = None
) -> list[Status]:
    """The latest batches, newest first. `get_batch` attaches to one by its `id`."""
    connection = Connection(base_url, api_key)
    batches: list[Status] = []
    while len(batches) < limit:
        after = batches[-1].id if batches else None
        size = min(limit - len(batches), _LARGEST_PAGE)
        page = connection.get("/v1/batches", limit=size, after=after)
        batches += map(parse_status, page["data"])
        if not page["has_more"]:
            break
    return batches
