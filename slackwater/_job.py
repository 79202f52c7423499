"""A handle on one batch."""

import contextlib
import logging
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from slackwater._connection import Connection, poll_pauses
from slackwater._creation import create_batch, find_named
from slackwater._errors import BatchFailedError, SlackwaterError
from slackwater._export import Export
from slackwater._inputs import Template, request_file
from slackwater._lines import Line, Order, lineage, read_lines, read_merged
from slackwater._notebook import as_html
from slackwater._progress import job_progress
from slackwater._result import Result, succeeded
from slackwater._schema import AnswerSchema, parse_results
from slackwater._source import Source
from slackwater._status import Status, is_total_loss, metadata_of, parse_status
from slackwater._tables.fingerprint import METADATA_KEY
from slackwater._tables.opening import open_table
from slackwater._tables.prompts import Prompt
from slackwater._tables.saving import check_format, is_table_file, save_lines
from slackwater._tables.table import Table
from slackwater._text import printable
from slackwater._threads import sleep

log = logging.getLogger("slackwater")

_LARGEST_PAGE = 100
_NEVER_STARTED = "Batch %s has no results: it was %s before it started. Submit it again."


class Job:
    """A batch on the service. Get one from `submit_batch`, `submit_table` or `get_batch`."""

    def __init__(
        self,
        connection: Connection,
        batch_id: str,
        template: Template,
        table: Table | None = None,
        fingerprint: str | None = None,
    ) -> None:
        # A named batch may have been made from another table that gave the same requests.
        self._fingerprint = fingerprint
        self._connection, self._template, self._table = connection, template, table
        self._warned: set[str] = set()
        self.id = batch_id

    def __repr__(self) -> str:
        return f"<Job {self.id} at {self._connection.url}>"

    def _repr_html_(self) -> str | None:
        try:
            batch = self._connection.get(f"/v1/batches/{self.id}", time.monotonic() + 2)
        except (SlackwaterError, TimeoutError):
            return None
        return as_html(parse_status(batch))

    def status(self) -> Status:
        """Ask how it is doing."""
        return parse_status(self._connection.get(f"/v1/batches/{self.id}"))

    def wait(self, timeout: float | None = None, *, progress: bool = True) -> Status:
        """Block until the batch has ended, showing progress on standard error.

        Raises `BatchFailedError` if the file was invalid or every request failed, and
        `TimeoutError` after `timeout` seconds. Giving up on the wait leaves the batch running.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        pauses = poll_pauses()
        with contextlib.ExitStack() as stack:
            display = stack.enter_context(contextlib.closing(job_progress())) if progress else None
            while True:
                status = parse_status(self._connection.get(f"/v1/batches/{self.id}", deadline))
                self._warn(status)
                if display:
                    display.show(status)
                if status.done:
                    break
                left = deadline - time.monotonic()
                if left <= 0:
                    raise TimeoutError(f"Batch {self.id} is still {status.state}.")
                sleep(min(next(pauses), left))
        if is_total_loss(status):
            raise BatchFailedError(status)
        return status

    def results(
        self, *, order: Order = "input", start: int = 0, wait: bool = True, merged: bool = False
    ) -> Iterator[Result]:
        """Yield one result for each request, failures included, while the batch runs or after.

        Args:
            order: `input` keeps the order of submission; `finished` gives each as soon as it ends.
            start: How many results to skip, to go on where an earlier reading stopped.
            wait: Whether to wait for the rest, or to stop at what is there now.
            merged: For a job made by `retry`: every request of the original, in input order, with
                its latest outcome.
        """
        lines = self._lines(order=order, start=start, wait=wait, merged=merged)
        return parse_results(self._loud_if_all_failed(lines), self._template.schema)

    def to_table(self, table: Any = None) -> Any:
        """Wait, and return the submitted rows with a column for each answer field and `error`.

        It is the kind of table that was submitted, or an Arrow table for a file. A job from
        `get_batch` needs the `table` again. After `retry`, each row has its latest outcome.
        """
        rows = self._table if table is None else open_table(table)
        if rows is None:
            raise TypeError("This job does not have the table. Pass it: job.to_table(table)")
        return self._export(merged=True).table(rows)

    def to_numpy(self) -> tuple[Any, Any]:
        """Wait, and return a float32 matrix of the embeddings and a mask of the rows that failed.

        Those rows hold NaN. After `retry`, each row has its latest outcome.
        """
        return self._export(merged=True).matrix()

    def save(
        self, path: str | os.PathLike[str], *, merged: bool = False, table: Any = None
    ) -> None:
        """Wait, and write every result in input order. The file appears whole or not at all.

        The extension decides: `.parquet`, `.csv`, `.tsv`, `.json`, or else JSON lines. A further
        `.gz`, `.bz2`, `.xz` or `.zst` compresses it. With a table, the file holds what `to_table`
        returns. Without one, JSON is in OpenAI's format, and the others have `custom_id` in place
        of the table's columns.
        """
        self._save(Path(path), merged, self._table if table is None else open_table(table))

    def cancel(self) -> Status:
        """Stop for good. What has finished is kept."""
        return parse_status(self._connection.post(f"/v1/batches/{self.id}/cancel"))

    def pause(self) -> Status:
        """Send no more of its requests until `resume`. Its window keeps running."""
        return self._act("pause")

    def resume(self) -> Status:
        """Go on after `pause`."""
        return self._act("resume")

    def extend(self, completion_window: str) -> Status:
        """Give it longer: a new window such as `48h`, counted from its creation."""
        return self._act("extend", completion_window=completion_window)

    def delete(self, *, with_input: bool = False) -> None:
        """Delete it and its results, once it has ended. A shared input file always stays."""
        self._connection.delete(f"/slackwater/v1/batches/{self.id}", with_input=with_input)

    def retry(
        self, *, truncated: bool = False, max_tokens: int | None = None, name: str | None = None
    ) -> "Job":
        """Start a batch of the failed and unfinished requests, and the `truncated` if asked.

        `max_tokens` raises their token limit, and implies `truncated`.
        """
        retry = self._act("retry", truncated=truncated, max_tokens=max_tokens, name=name)
        return Job(self._connection, retry.id, self._template, self._table, self._fingerprint)

    def rerun(
        self,
        requests: Any,
        /,
        prompt: Prompt | None = None,
        *,
        queue_class: str | None = None,
        name: str | None = None,
        completion_window: str | None = None,
        metadata: Mapping[str, str] | None = None,
        first: int | None = None,
        group_prefixes: bool | None = None,
        **params: Any,
    ) -> "Job":
        """Start a batch in which only the requests that this one has not answered are run.

        It takes what `submit_table` or `submit_batch` took. What is left out stays as it was, but
        for `name`, `metadata` and `first`, and so does a token limit that `retry` has raised. A job
        from `get_batch` needs the prompt and the params again.
        """
        earlier = self.status()
        retries = lineage(self._connection, earlier)
        limits = [status.batch["slackwater"]["retry_max_tokens"] or 0 for status in retries]
        raised_limit = max(self._template.raised_limit or 0, *limits) or None
        template = replace(self._template, raised_limit=raised_limit).changed(params, prompt)
        if template.prompt is None and METADATA_KEY in metadata_of(earlier):
            raise TypeError("This job does not have the prompt. Pass it: job.rerun(table, prompt)")
        was_grouped = earlier.batch["slackwater"]["group_prefixes"]
        return start_job(
            self._connection,
            requests if template.prompt is None else open_table(requests),
            replace(template, endpoint=template.endpoint or earlier.batch["endpoint"]),
            first,
            queue_class=queue_class or metadata_of(earlier).get("queue_class"),
            name=name,
            completion_window=completion_window or earlier.batch["completion_window"],
            metadata=metadata,
            group_prefixes=was_grouped if group_prefixes is None else group_prefixes,
            reuse_from=self.id,
        )

    def _save(self, path: Path, merged: bool, table: Table | None) -> int:
        """Returns how many rows of a table have no answer."""
        check_format(path)
        if table or is_table_file(path):
            return self._export(merged or table is not None).save(table, path)
        save_lines(self._loud_if_all_failed(self._lines(merged=merged)), path)
        return 0

    def _export(self, merged: bool) -> Export:
        status = self.status()
        if not status.done:
            # Rows that all failed still make a table, in which each has its error.
            with contextlib.suppress(BatchFailedError):
                self.wait()
            status = self.status()
        self._warn(status)
        if status.state == "failed":
            raise BatchFailedError(status)
        if not status.total:
            raise SlackwaterError(_NEVER_STARTED % (self.id, status.state))
        lines = self._loud_if_all_failed(self._lines(merged=merged))
        return Export(self._connection, status, lines, self._template.schema, self._fingerprint)

    def _act(self, action: str, **fields: object) -> Status:
        path = f"/slackwater/v1/batches/{self.id}/{action}"
        return parse_status(self._connection.post(path, **fields))

    def _lines(
        self, *, order: Order = "input", start: int = 0, wait: bool = True, merged: bool = False
    ) -> Iterator[Line]:
        if not merged:
            return read_lines(self._connection, self.id, order=order, start=start, wait=wait)
        if (order, start, wait) != ("input", 0, True):
            raise ValueError("Merged results come whole and in input order.")
        return read_merged(self._connection, self.id)

    def _loud_if_all_failed(self, lines: Iterable[Line]) -> Iterator[Line]:
        any_succeeded = False
        for line in lines:
            any_succeeded |= succeeded(line)
            yield line
        if any_succeeded:
            return
        if (status := self.status()).done and not status.total:
            log.warning(_NEVER_STARTED, self.id, status.state)
        elif is_total_loss(status):
            log.warning("%s", BatchFailedError(status))

    def _warn(self, status: Status) -> None:
        for warning in status.warnings:
            # A warning's figures move from poll to poll; it is still the same warning.
            gist = re.sub(r"\d[\d.,]* ?[a-z]*", "", warning)
            if gist not in self._warned:
                self._warned.add(gist)
                log.warning("Batch %s: %s", self.id, printable(warning))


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
    template = Template({}, schema=AnswerSchema.of(response_format) if response_format else None)
    connection = Connection(base_url, api_key)
    if re.fullmatch(r"batch_\w+", id_or_name):
        try:
            return Job(connection, connection.get(f"/v1/batches/{id_or_name}")["id"], template)
        except SlackwaterError as error:
            if error.status_code != 404:
                raise
    if named := find_named(connection, id_or_name):
        return Job(connection, named.id, template)
    raise SlackwaterError(f"No batch has the id or name {id_or_name!r}.", 404)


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


def start_job(
    connection: Connection,
    source: Source | Table,
    template: Template,
    first: int | None,
    **options: Any,
) -> Job:
    with request_file(source, template, first) as requests:
        status = create_batch(connection, requests, endpoint=template.endpoint, **options)
    table = source if isinstance(source, Table) else None
    job = Job(connection, status.id, template, table, requests.metadata.get(METADATA_KEY))
    job._warn(status)
    return job
