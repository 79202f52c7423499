"""What a user can do with one batch."""

import logging
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from slackwater._http.connection import Connection
from slackwater._http.errors import BatchFailedError, SlackwaterError, ignoring
from slackwater._http.lines import Order, read_lines, read_merged, read_status
from slackwater._jobs.creation import BatchOptions, create_batch, find_named
from slackwater._jobs.deadline import Deadline, as_sent, resolve, window_for
from slackwater._jobs.export import Export
from slackwater._jobs.following import Follower, overall, to_retry
from slackwater._jobs.progress import as_html
from slackwater._shared.requests.inputs import Template, request_file
from slackwater._shared.requests.source import Source
from slackwater._shared.results.result import Line, Result, is_answered
from slackwater._shared.results.schema import parse_results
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

log = logging.getLogger("slackwater")

_NEVER_STARTED = "Batch %s has no results: it was %s before it started. Submit it again."


@dataclass(eq=False, repr=False)
class Job:
    """A batch on the service. Get one from `submit_batch`, `submit_table` or `get_batch`."""

    id: str
    _connection: Connection
    _follower: Follower
    _template: Template
    _table: Table | None = None
    _fingerprint: str | None = None
    """Of that table. A named batch may have been made from another that gave the same requests."""
    _is_trial: bool = False

    def __repr__(self) -> str:
        return f"<Job {self.id} at {self._connection.url}>"

    def _repr_html_(self) -> str | None:
        try:
            return as_html(read_status(self._connection, self.id, time.monotonic() + 2))
        except (SlackwaterError, TimeoutError):
            return None

    def status(self) -> Status:
        """Ask how it is doing. With `until_valid`, the counts take in its retries."""
        return self._overall() if self._follower.until_valid else self._follower.status(self.id)

    def wait(self, timeout: float | None = None, *, progress: bool = True) -> Status:
        """Block until the batch has ended, showing progress on standard error.

        With `until_valid`, it also starts the retries and waits for those.

        Raises `BatchFailedError` if the file was invalid or no request got an answer, and
        `TimeoutError` after `timeout` seconds. Giving up on the wait leaves the batch running.
        """
        until = time.monotonic() + (math.inf if timeout is None else timeout)
        follow = self._follower.settle if self._follower.until_valid else self._follower.wait
        status = follow(self.id, until, progress)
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
            merged = bool(self._follower.until_valid) and (order, start, wait) == ("input", 0, True)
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
        self._save(path, merged or bool(self._follower.until_valid), rows, prompts)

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
        changes = {"completion_window": completion_window, "queue_class": queue_class}
        changes["deadline"] = as_sent(due) if due else None
        path = f"/slackwater/v1/batches/{batch['id']}"
        return parse_status(self._connection.patch(path, **changes))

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
        options = BatchOptions(deadline=deadline, until_valid=until_valid)
        due = as_sent(options.due) if options.due else None
        source = to_retry(self._follower.chain(self.id), bool(truncated or max_tokens))
        is_due = source.failed or (source.truncated and (truncated or max_tokens))
        follower = replace(self._follower, until_valid=until_valid, retries_started=1)
        job = replace(self, id=source.id, _follower=follower)
        if source.id != self.id and not (source.done and is_due):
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
        if due:
            with ignoring(409):  # It has ended already.
                job.update(deadline=due)
        return job

    def rerun(
        self,
        requests: Any,
        /,
        prompt: Prompt | None = None,
        *,
        encoding: str | None = None,
        sheet: str | None = None,
        **keywords: Any,
    ) -> "Job":
        """Start a batch in which only the requests that this one has not answered are run.

        It takes what `submit_table` or `submit_batch` took. What is left out stays as it was, but
        for `name`, `deadline`, `metadata` and `first`, and so does a token limit that `retry` has
        raised. A job from `get_batch` needs the prompt and the params again.
        """
        retries = self._follower.chain(self.id)
        earlier, ours = retries[-1], retries[-1].batch["slackwater"]
        # A full class may have moved it to another, which its owner did not ask for.
        asked = (metadata_of(earlier) if ours["admission"] else ours).get("queue_class")
        kept = {"until_valid": self._follower.until_valid, "group_prefixes": ours["group_prefixes"]}
        options = BatchOptions.take(keywords, queue_class=asked, **kept)
        window_s = earlier.batch["expires_at"] - earlier.batch["created_at"]
        fits_window = not options.due or options.due.timestamp() < time.time() + window_s
        if fits_window and not options.completion_window:
            options.completion_window = earlier.batch["completion_window"]
        limits = [status.batch["slackwater"]["retry_max_tokens"] or 0 for status in retries]
        raised_limit = max(self._template.raised_limit or 0, *limits) or None
        # A batch that never started may have been given its route by a bad file.
        endpoint = self._template.endpoint or (earlier.batch["endpoint"] if earlier.total else None)
        template = replace(self._template, raised_limit=raised_limit, endpoint=endpoint)
        template = template.changed(keywords, prompt)
        if template.prompt is not None:
            requests = open_table(requests, encoding=encoding, sheet=sheet)
        elif METADATA_KEY in metadata_of(earlier):
            raise TypeError("This job does not have the prompt. Pass it: job.rerun(table, prompt)")
        return start_job(self._connection, requests, template, options, reuse_from=earlier.id)

    def _overall(self) -> Status:
        return overall(self._follower.chain(self.id))

    def _settle(self) -> Status:
        return self._follower.settle(self.id)

    def _running(self) -> Status:
        """The batch itself, or once that has ended its latest retry."""
        return Follower(self._connection).chain(self.id)[-1]

    def _save(self, path: Location, merged: bool, table: Table | None, prompts: bool | None) -> int:
        """Returns how many rows of a table have no answer."""
        check_format(path)
        if table or is_table_file(path):
            return self._export(merged or table is not None, prompts).save(table, path)
        save_lines(self._concluded(self._lines(merged=merged, prompts=prompts)), path)
        return 0

    def _export(self, merged: bool, prompts: bool | None) -> Export:
        # Rows that all failed still make a table, in which each has its error.
        status = self._settle() if merged else self._follower.warn(self._follower.status(self.id))
        if not status.done:
            status = self._follower.wait(self.id)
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
        latest = self._settle() if self._follower.until_valid else self._running()
        yield from read_merged(self._connection, latest.id, prompts)

    def _concluded(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Once they have all been read, the service's counts take in what the class refused."""
        any_answered = False
        for line in lines:
            any_answered |= is_answered(line)
            yield line
        status = self._follower.status(self.id)
        if status.done and not status.total:
            log.warning(_NEVER_STARTED, self.id, status.state)
        elif is_total_loss(status) and not any_answered:
            log.warning("%s", BatchFailedError(status))


def start_job(
    connection: Connection,
    source: Source | Table,
    template: Template,
    options: BatchOptions,
    reuse_from: str | None = None,
) -> Job:
    table = source if isinstance(source, Table) else None
    # A plain file of requests keeps the meaning that OpenAI gives to its counts.
    is_checked = bool(table or template.schema or options.until_valid)
    extensions = {"validate_answers": is_checked, "reuse_from": reuse_from}
    with request_file(source, template, options.first) as requests:
        status = create_batch(connection, requests, template.endpoint, options, **extensions)
    follower = Follower(connection, template.schema, options.until_valid)
    follower.warn(status)
    fingerprint = requests.metadata.get(METADATA_KEY)
    return Job(status.id, connection, follower, template, table, fingerprint, bool(options.first))
