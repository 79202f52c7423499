"""A batch and its retries, taken as one piece of work."""

import math
import time
from dataclasses import dataclass, field, replace
from itertools import pairwise

from slackwater._http.connection import Connection
from slackwater._http.errors import SlackwaterError
from slackwater._http.lines import PAGE_LINES, lineage
from slackwater._shared.results.result import parse_result, succeeded
from slackwater._shared.results.schema import AnswerSchema
from slackwater._shared.results.status import Status, parse_status


@dataclass
class Statuses:
    """Asks how batches are doing, after telling the service of answers that the schema refuses.

    The service checks most of a JSON Schema itself, but it cannot run a class's validators.
    """

    connection: Connection
    schema: AnswerSchema | None
    _checked: dict[str, float] = field(default_factory=dict)
    """How many results of each batch have been checked, in the order of finishing."""

    def of(self, batch_id: str, until: float = math.inf, *, polling: bool = False) -> Status:
        """Raises `TimeoutError` at `until` (`time.monotonic`). A poll waits for a full page."""
        status = parse_status(self.connection.get(f"/v1/batches/{batch_id}", until))
        schema = self.schema
        if not (schema and schema.needs_client and status.batch["slackwater"]["validate_answers"]):
            return status
        finished = status.completed + status.failed
        least = PAGE_LINES if polling and not status.done else 1
        try:
            while finished - self._checked.setdefault(batch_id, 0) >= least:
                status = self._check_page(batch_id, schema, until) or status
                finished = status.completed + status.failed
                if finished - self._checked[batch_id] >= least and time.monotonic() > until:
                    raise TimeoutError(f"The answers of {batch_id} are still being checked.")
        except SlackwaterError as error:
            # Its files are gone, or this is not the class that it was submitted with.
            if error.status_code not in (409, 410):
                raise
            self._checked[batch_id] = math.inf
        return status

    def chain(self, batch_id: str, until: float = math.inf) -> list[Status]:
        """From the original batch, through this one, to the latest retry."""
        latest = self.of(batch_id, until)
        while retry_id := latest.batch["slackwater"]["retried_by"]:
            retry = self.of(retry_id, until)
            if retry.done and not retry.total:
                break
            latest = retry
        earlier = lineage(self.connection, latest)[:0:-1]
        return [*(self.of(status.id, until) for status in earlier), latest]

    def _check_page(self, batch_id: str, schema: AnswerSchema, until: float) -> Status | None:
        path, cursor = f"/slackwater/v1/batches/{batch_id}", self._checked[batch_id]
        page = self.connection.get(
            f"{path}/results", until, order="finished", cursor=cursor, limit=PAGE_LINES
        )
        reasons = {
            line["slackwater"]["index"]: error.message
            for line in filter(succeeded, page["data"])
            if (error := schema.applied(parse_result(line)).error)
        }
        batch = None
        if reasons:
            sent = schema.json_schema
            batch = self.connection.post(f"{path}/rejections", reasons=reasons, json_schema=sent)
        self._checked[batch_id] = page["next_cursor"] if page["data"] else math.inf
        return parse_status(batch) if batch else None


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


def may_improve(status: Status) -> bool:
    """Whether a retry is worth its cost. A request that the engine refuses stays refused."""
    refused = sum(error.count for error in status.errors if error.code == "http_400")
    return status.state == "completed" and status.failed > refused


def _left_out(batch: Status, retry: Status, truncated: bool = False) -> int:
    return max(0, batch.failed + truncated * batch.truncated - retry.total) if retry.total else 0
