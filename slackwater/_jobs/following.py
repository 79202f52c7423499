"""Follows a batch and its retries, which are taken as one piece of work."""

import logging
import math
import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from tqdm import tqdm

from slackwater._http.connection import Connection, poll_pauses
from slackwater._http.errors import ignoring
from slackwater._http.lines import PAGE_LINES, lineage, read_status
from slackwater._http.threads import sleep
from slackwater._jobs.progress import shown
from slackwater._shared.results.result import parse_result, succeeded
from slackwater._shared.results.schema import AnswerSchema
from slackwater._shared.results.status import Status, parse_status
from slackwater._shared.text import printable

log = logging.getLogger("slackwater")

_UNCHECKED = (
    "It was submitted without a check of its answers, so only its failed requests are retried. "
    "Rerun it with until_valid to have them checked."
)


@dataclass
class Follower:
    """Each `until` is a `time.monotonic` at which `TimeoutError` is raised."""

    connection: Connection
    schema: AnswerSchema | None = None
    until_valid: int = 0
    retries_started: int = 0
    checked: dict[str, float] = field(default_factory=dict)
    """How many results of each batch have been checked, in the order of finishing."""
    warned: set[str] = field(default_factory=set)

    def status(self, batch_id: str, until: float = math.inf, *, polling: bool = False) -> Status:
        """How it is doing, once the service has been told of answers that the schema refuses.

        The service checks most of a JSON Schema itself, but it cannot run a class's validators.
        """
        status, schema = read_status(self.connection, batch_id, until), self.schema
        if not (schema and schema.needs_client and status.batch["slackwater"]["validate_answers"]):
            return status
        least = PAGE_LINES if polling and not status.done else 1  # A poll waits for a full page.
        is_late = False
        while status.completed + status.failed - self.checked.setdefault(batch_id, 0) >= least:
            if is_late:
                raise TimeoutError(f"The answers of {batch_id} are still being checked.")
            status = self._check_page(status, schema, until)
            is_late = time.monotonic() > until
        return status

    def chain(self, batch_id: str, until: float = math.inf) -> list[Status]:
        """From the original batch, through this one, to the latest retry."""
        latest = self.status(batch_id, until)
        while retry_id := latest.batch["slackwater"]["retried_by"]:
            retry = self.status(retry_id, until)
            if retry.done and not retry.total:
                break
            latest = retry
        earlier = lineage(self.connection, latest)[:0:-1]
        return [*(self.status(status.id, until) for status in earlier), latest]

    def wait(self, batch_id: str, until: float = math.inf, progress: bool = True) -> Status:
        """Wait for this batch alone."""
        polls = self._polls(batch_id, until)
        return deque(shown(polls) if progress else polls, maxlen=1)[0]

    def settle(self, batch_id: str, until: float = math.inf, progress: bool = True) -> Status:
        """Wait for the batch and its retries, and start those that `until_valid` allows."""
        while True:
            chain = self.chain(batch_id, until)
            source = to_retry(chain)
            if not self.warn(chain[-1]).done:
                self.wait(chain[-1].id, until, progress)
            elif self.retries_started < self.until_valid and _may_improve(source):
                self.retries_started += 1
                self.connection.post(f"/slackwater/v1/batches/{source.id}/retry")
            else:
                return overall(chain)

    def warn(self, status: Status) -> Status:
        """Log each of its warnings that is new."""
        is_unchecked = self.until_valid and not status.batch["slackwater"]["validate_answers"]
        for warning in (*status.warnings, *[_UNCHECKED] * bool(is_unchecked)):
            # A warning's figures move from poll to poll; it is still the same warning.
            gist = re.sub(r"\d[\d.,]* ?[a-z]*", "", warning)
            if gist not in self.warned:
                self.warned.add(gist)
                with tqdm.external_write_mode(sys.stderr):
                    log.warning("Batch %s: %s", status.id, printable(warning))
        return status

    def _polls(self, batch_id: str, until: float) -> Iterator[Status]:
        for pause in poll_pauses():
            yield (status := self.warn(self.status(batch_id, until, polling=True)))
            if status.done:
                return
            if (left := until - time.monotonic()) <= 0:
                raise TimeoutError(f"Batch {batch_id} is still {status.state}.")
            sleep(min(pause, left))

    def _check_page(self, status: Status, schema: AnswerSchema, until: float) -> Status:
        path, cursor = f"/slackwater/v1/batches/{status.id}", self.checked[status.id]
        next_cursor = math.inf
        # Its files may be gone, or this may not be the class that it was submitted with.
        with ignoring(409, 410):
            page = self.connection.get(
                f"{path}/results", until, order="finished", cursor=cursor, limit=PAGE_LINES
            )
            reasons = {
                line["slackwater"]["index"]: error.message
                for line in filter(succeeded, page["data"])
                if (error := schema.applied(parse_result(line)).error)
            }
            if reasons:
                sent = {"reasons": reasons, "json_schema": schema.json_schema}
                status = parse_status(self.connection.post(f"{path}/rejections", **sent))
            next_cursor = page["next_cursor"] if page["data"] else math.inf
        self.checked[status.id] = next_cursor
        return status


def overall(chain: list[Status]) -> Status:
    """The latest batch's status, with the counts of all the original's requests."""
    original, latest = chain[0], chain[-1]
    left_out = sum(_left_out(*pair) for pair in pairwise(chain))
    running = latest.total or (chain[-2].failed if latest is not original else 0)
    return replace(
        latest,
        name=original.name,
        total=original.total,
        completed=original.total - running - left_out + latest.completed,
        failed=latest.failed + left_out,
        invalid=latest.invalid + left_out,
        reused=original.reused,
    )


def to_retry(chain: list[Status], truncated: bool = False) -> Status:
    """The latest batch, unless an earlier one has more to repeat than its retry took.

    That is so if answers were refused since, or if the `truncated` are wanted and were left behind.
    """
    pairs = pairwise(chain)
    return next((batch for batch, retry in pairs if _left_out(batch, retry, truncated)), chain[-1])


def _may_improve(status: Status) -> bool:
    """Whether a retry is worth its cost. A request that the engine refuses stays refused."""
    refused = sum(error.count for error in status.errors if error.code == "http_400")
    return status.state == "completed" and status.failed > refused


def _left_out(batch: Status, retry: Status, truncated: bool = False) -> int:
    return max(0, batch.failed + truncated * batch.truncated - retry.total) if retry.total else 0
