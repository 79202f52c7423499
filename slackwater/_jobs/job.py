"""A handle on one batch."""

import contextlib
import copy
import logging
import math
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from tqdm import tqdm

from slackwater._http.connection import Connection, poll_pauses
from slackwater._http.errors import BatchFailedError, SlackwaterError
from slackwater._http.lines import Order, read_lines, read_merged
from slackwater._http.threads import sleep
from slackwater._jobs.creation import create_batch, find_named
from slackwater._jobs.deadline import Deadline, as_sent, resolve, window_for
from slackwater._jobs.export import Export
from slackwater._jobs.notebook import as_html
from slackwater._jobs.progress import job_progress
from slackwater._jobs.retries import Statuses, may_improve, overall, to_retry
from slackwater._shared.requests.inputs import Template, request_file
from slackwater._shared.requests.source import Source
from slackwater._shared.results.result import Line, Result, is_answered
from slackwater._shared.results.schema import AnswerSchema, parse_results
from slackwater._shared.results.status import (
    Status,
    is_total_loss,
    metadata_of,
    moment,
    parse_status,
)
from slackwater._shared.tables.fingerprint import METADATA_KEY
from slackwater._shared.tables.opening import open_table
from slackwater._shared.tables.prompts import Prompt
from slackwater._shared.tables.saving import Location, check_format, is_table_file, save_lines
from slackwater._shared.tables.table import Table
from slackwater._shared.text import printable

log = logging.getLogger("slackwater")

_LARGEST_PAGE = 100
_NEVER_STARTED = "Batch %s has no results: it was %s before it started. Submit it again."
_UNCHECKED = (
    "It was submitted without a check of its answers, so only its failed requests are retried. "
    "Rerun it with until_valid to have them checked."
)


class Job:
    """A batch on the service. Get one from `submit_batch`, `submit_table` or `get_batch`."""

    def __init__(
        self,
        connection: Connection,
        batch_id: str,
        template: Template,
        table: Table | None = None,
        fingerprint: str | None = None,
        *,
        until_valid: int = 0,
        is_trial: bool = False,
    ) -> None:
        # A named batch may have been made from another table that gave the same requests.
        self._fingerprint = fingerprint
        self._connection, self._template, self._table = connection, template, table
        self._statuses = Statuses(connection, template.schema)
        self._until_valid = self._retries_left = until_valid
        self._is_trial = is_trial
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
        """Ask how it is doing. With `until_valid`, the counts take in its retries."""
        return self._overall() if self._until_valid else self._statuses.of(self.id)

    def wait(self, timeout: float | None = None, *, progress: bool = True) -> Status:
        """Block until the batch has ended, showing progress on standard error.

        With `until_valid`, it also starts the retries and waits for those.

        Raises `BatchFailedError` if the file was invalid or no request got an answer, and
        `TimeoutError` after `timeout` seconds. Giving up on the wait leaves the batch running.
        """
        until = time.monotonic() + (math.inf if timeout is None else timeout)
        if self._until_valid:
            status = self._settle(until, progress)
        else:
            status = self._follow(self.id, until, progress)
        if is_total_loss(status):
            raise BatchFailedError(status)
        return status

    def results(
        self,
        *,
        order: Order = "input",
        start: int = 0,
        wait: bool = True,
        merged: bool | None = None,
        prompts: bool = True,
    ) -> Iterator[Result]:
        """Yield one result for each request, failures included, while the batch runs or after.

        Args:
            order: `input` keeps the order of submission; `finished` gives each as soon as it ends.
            start: How many results to skip, to go on where an earlier reading stopped.
            wait: Whether to wait for the rest, or to stop at what is there now.
            merged: Every request of the original batch, in input order, with its outcome after the
                latest retry. It is the default with `until_valid`.
            prompts: Whether each result has its `prompt`.
        """
        if merged is None:
            merged = bool(self._until_valid) and (order, start, wait) == ("input", 0, True)
        lines = self._lines(order=order, start=start, wait=wait, merged=merged, prompts=prompts)
        return parse_results(self._concluded(lines), self._template.schema)

    def to_table(
        self,
        table: Any = None,
        *,
        prompts: bool | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> Any:
        """Wait, and return the submitted rows with a column for each answer field and `error`.

        It is the kind of table that was submitted, or an Arrow table for a file. A job from
        `get_batch` needs the `table` again. After `retry`, each row has its latest outcome.
        `prompts` adds a column of what the model was asked, as is the default after `first`.
        """
        rows = self._table if table is None else open_table(table, encoding=encoding, sheet=sheet)
        if rows is None:
            raise TypeError("This job does not have the table. Pass it: job.to_table(table)")
        return self._export(True, prompts).table(rows)

    def to_numpy(self) -> tuple[Any, Any]:
        """Wait, and return a float32 matrix of the embeddings and a mask of the rows that failed.

        Those rows hold NaN. After `retry`, each row has its latest outcome.
        """
        return self._export(True, prompts=False).matrix()

    def save(
        self,
        path: Location,
        *,
        merged: bool = False,
        table: Any = None,
        prompts: bool | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> None:
        """Wait, and write every result in input order. The file appears whole or not at all.

        `path` is a file, a folder or a URL. The extension decides: `.parquet`, `.csv`, `.tsv`,
        `.xlsx`, `.json`, or else JSON lines. A further `.gz`, `.bz2`, `.xz` or `.zst` compresses
        it. With a table, it holds what `to_table` returns. Without one, JSON is in OpenAI's
        format, and the others have `custom_id` in place of the table's columns.
        """
        rows = self._table if table is None else open_table(table, encoding=encoding, sheet=sheet)
        self._save(path, merged or bool(self._until_valid), rows, prompts)

    def cancel(self) -> Status:
        """Stop for good. What has finished is kept."""
        return parse_status(self._connection.post(f"/v1/batches/{self._running().id}/cancel"))

    def pause(self) -> Status:
        """Send no more of its requests until `resume`. Its window keeps running."""
        return self._act("pause")

    def resume(self) -> Status:
        """Go on after `pause`."""
        return self._act("resume")

    def extend(self, completion_window: str) -> Status:
        """Give it longer: a new window such as `48h`, counted from its creation."""
        return self._act("extend", completion_window=completion_window)

    def update(
        self,
        *,
        deadline: Deadline | None = None,
        completion_window: str | None = None,
        queue_class: str | None = None,
    ) -> Status:
        """Change any of these while it runs. The window can only grow, and does for a deadline."""
        if deadline is None and not (completion_window or queue_class):
            raise ValueError("Give a deadline, a completion window or a queue class to change.")
        due, batch = None if deadline is None else resolve(deadline), self._running().batch
        if due and due.timestamp() > batch["expires_at"]:
            completion_window = completion_window or window_for(due, moment(batch["created_at"]))
        changed = self._connection.patch(
            f"/slackwater/v1/batches/{batch['id']}",
            deadline=due and as_sent(due),
            completion_window=completion_window,
            queue_class=queue_class,
        )
        return parse_status(changed)

    def delete(self, *, with_input: bool = False) -> None:
        """Delete it and its results, once it has ended. A shared input file always stays."""
        self._connection.delete(f"/slackwater/v1/batches/{self.id}", with_input=with_input)

    def retry(
        self,
        *,
        truncated: bool = False,
        max_tokens: int | None = None,
        name: str | None = None,
        deadline: Deadline | None = None,
        until_valid: int = 0,
    ) -> "Job":
        """Start a batch of the failed, invalid and unfinished requests, and `truncated` if asked.

        It goes on from the latest retry, and returns that one if it still runs or left nothing.
        `max_tokens` raises the token limit, and implies `truncated`. `until_valid` goes on for up
        to so many retries in all, while the job is waited for. Without a `deadline`, it keeps the
        batch's while that is ahead.
        """
        _check_retries(until_valid)
        due = None if deadline is None else as_sent(resolve(deadline))
        source = to_retry(self._statuses.chain(self.id), bool(truncated or max_tokens))
        is_due = source.failed or (source.truncated and (truncated or max_tokens))
        job = copy.copy(self)
        job._until_valid, job._retries_left = until_valid, max(0, until_valid - 1)
        if source.id != self.id and not (source.done and is_due):
            job.id = source.id
            return job
        namesake = find_named(self._connection, name) if name else None
        # A recurring job gives each night's retry the same name.
        is_earlier_retry = namesake and namesake.batch["slackwater"]["retry_of"]
        job.id = self._connection.post(
            f"/slackwater/v1/batches/{source.id}/retry",
            truncated=truncated,
            max_tokens=max_tokens,
            name=name,
            replaces=namesake.id if namesake and is_earlier_retry else None,
        )["id"]
        try:
            if due:
                job.update(deadline=due)
        except SlackwaterError as error:
            if error.status_code != 409:  # It has ended already.
                raise
        return job

    def rerun(
        self,
        requests: Any,
        /,
        prompt: Prompt | None = None,
        *,
        queue_class: str | None = None,
        name: str | None = None,
        deadline: Deadline | None = None,
        completion_window: str | None = None,
        until_valid: int | None = None,
        metadata: Mapping[str, str] | None = None,
        first: int | None = None,
        group_prefixes: bool | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        **params: Any,
    ) -> "Job":
        """Start a batch in which only the requests that this one has not answered are run.

        It takes what `submit_table` or `submit_batch` took. What is left out stays as it was, but
        for `name`, `deadline`, `metadata` and `first`, and so does a token limit that `retry` has
        raised. A job from `get_batch` needs the prompt and the params again.
        """
        retries = self._statuses.chain(self.id)
        earlier = retries[-1]
        limits = [status.batch["slackwater"]["retry_max_tokens"] or 0 for status in retries]
        raised_limit = max(self._template.raised_limit or 0, *limits) or None
        template = replace(self._template, raised_limit=raised_limit).changed(params, prompt)
        if template.prompt is None and METADATA_KEY in metadata_of(earlier):
            raise TypeError("This job does not have the prompt. Pass it: job.rerun(table, prompt)")
        was_grouped = earlier.batch["slackwater"]["group_prefixes"]
        span = timedelta(seconds=earlier.batch["expires_at"] - earlier.batch["created_at"])
        if deadline is None or resolve(deadline) < datetime.now(UTC) + span:
            completion_window = completion_window or earlier.batch["completion_window"]
        # A batch that never started may have been given its route by a bad file.
        endpoint = template.endpoint or (earlier.batch["endpoint"] if earlier.total else None)
        # A full class may have moved it to another, which its owner did not ask for.
        was_moved = earlier.batch["slackwater"]["admission"]
        asked_class = metadata_of(earlier).get("queue_class") if was_moved else earlier.queue_class
        return start_job(
            self._connection,
            requests
            if template.prompt is None
            else open_table(requests, encoding=encoding, sheet=sheet),
            replace(template, endpoint=endpoint),
            first,
            queue_class=queue_class or asked_class,
            name=name,
            deadline=deadline,
            completion_window=completion_window,
            until_valid=self._until_valid if until_valid is None else until_valid,
            metadata=metadata,
            group_prefixes=was_grouped if group_prefixes is None else group_prefixes,
            reuse_from=earlier.id,
        )

    def _overall(self, until: float = math.inf) -> Status:
        return overall(self._statuses.chain(self.id, until))

    def _running(self) -> Status:
        """The batch itself, or once that has ended its latest retry."""
        return Statuses(self._connection, None).chain(self.id)[-1]

    def _settle(self, until: float = math.inf, progress: bool = True) -> Status:
        """Wait for the batch and its retries, and start those that `until_valid` allows."""
        while True:
            chain = self._statuses.chain(self.id, until)
            self._warn(latest := chain[-1])
            if not latest.done:
                self._follow(latest.id, until, progress)
            elif self._retries_left and may_improve(source := to_retry(chain)):
                self._retries_left -= 1
                self._connection.post(f"/slackwater/v1/batches/{source.id}/retry")
            else:
                return overall(chain)

    def _follow(self, batch_id: str, until: float, progress: bool) -> Status:
        pauses = poll_pauses()
        with contextlib.ExitStack() as stack:
            display = stack.enter_context(contextlib.closing(job_progress())) if progress else None
            while True:
                status = self._statuses.of(batch_id, until, polling=True)
                self._warn(status)
                if display:
                    display.show(status)
                if status.done:
                    return status
                left = until - time.monotonic()
                if left <= 0:
                    raise TimeoutError(f"Batch {batch_id} is still {status.state}.")
                sleep(min(next(pauses), left))

    def _save(self, path: Location, merged: bool, table: Table | None, prompts: bool | None) -> int:
        """Returns how many rows of a table have no answer."""
        check_format(path)
        if table or is_table_file(path):
            return self._export(merged or table is not None, prompts).save(table, path)
        save_lines(self._concluded(self._lines(merged=merged, prompts=prompts)), path)
        return 0

    def _export(self, merged: bool, prompts: bool | None) -> Export:
        # Rows that all failed still make a table, in which each has its error.
        status = self._settle() if merged else self._statuses.of(self.id)
        if not status.done:
            status = self._follow(self.id, math.inf, progress=True)
        self._warn(status)
        if status.state == "failed":
            raise BatchFailedError(status)
        if not status.total:
            raise SlackwaterError(_NEVER_STARTED % (self.id, status.state))
        lines = self._concluded(self._lines(merged=merged, prompts=prompts))
        return Export(self._connection, status, lines, self._template.schema, self._fingerprint)

    def _act(self, action: str, **fields: object) -> Status:
        path = f"/slackwater/v1/batches/{self._running().id}/{action}"
        return parse_status(self._connection.post(path, **fields))

    def _lines(
        self,
        *,
        order: Order = "input",
        start: int = 0,
        wait: bool = True,
        merged: bool = False,
        prompts: bool | None = None,
    ) -> Iterator[Line]:
        prompts = self._is_trial if prompts is None else prompts
        if not merged:
            return read_lines(
                self._connection, self.id, order=order, start=start, wait=wait, prompts=prompts
            )
        if (order, start, wait) != ("input", 0, True):
            raise ValueError("Merged results come whole and in input order.")
        return self._merged_lines(prompts)

    def _merged_lines(self, prompts: bool) -> Iterator[Line]:
        latest = self._settle() if self._until_valid else self._running()
        yield from read_merged(self._connection, latest.id, prompts)

    def _concluded(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Once they have all been read, the service's counts take in what the class refused."""
        any_answered = False
        for line in lines:
            any_answered |= is_answered(line)
            yield line
        status = self._statuses.of(self.id)
        if status.done and not status.total:
            log.warning(_NEVER_STARTED, self.id, status.state)
        elif is_total_loss(status) and not any_answered:
            log.warning("%s", BatchFailedError(status))

    def _warn(self, status: Status) -> None:
        is_unchecked = self._until_valid and not status.batch["slackwater"]["validate_answers"]
        for warning in (*status.warnings, *[_UNCHECKED] * bool(is_unchecked)):
            # A warning's figures move from poll to poll; it is still the same warning.
            gist = re.sub(r"\d[\d.,]* ?[a-z]*", "", warning)
            if gist not in self._warned:
                self._warned.add(gist)
                with tqdm.external_write_mode(sys.stderr):
                    log.warning("Batch %s: %s", status.id, printable(warning))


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
    *,
    deadline: Deadline | None,
    until_valid: int,
    **options: Any,
) -> Job:
    _check_retries(until_valid)
    due = None if deadline is None else resolve(deadline)
    table = source if isinstance(source, Table) else None
    with request_file(source, template, first) as requests:
        status = create_batch(
            connection,
            requests,
            endpoint=template.endpoint,
            deadline=due,
            # A plain file of requests keeps the meaning that OpenAI gives to its counts.
            validate_answers=bool(table or template.schema or until_valid),
            **options,
        )
    fingerprint = requests.metadata.get(METADATA_KEY)
    job = Job(
        connection,
        status.id,
        template,
        table,
        fingerprint,
        until_valid=until_valid,
        is_trial=bool(first),
    )
    job._warn(status)
    return job


def _check_retries(until_valid: int) -> None:
    if type(until_valid) is not int or until_valid < 0:
        raise ValueError(f"until_valid is a number of retries, such as 3, not {until_valid!r}.")
