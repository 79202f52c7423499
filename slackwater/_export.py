"""A batch's results as a table, a matrix or a file."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slackwater._connection import Connection
from slackwater._errors import SlackwaterError
from slackwater._lines import Line
from slackwater._result import Result
from slackwater._schema import AnswerSchema, parse_results
from slackwater._status import Status, metadata_of, parse_status
from slackwater._tables.answers import AnswerColumns, to_matrix
from slackwater._tables.fingerprint import submitted_rows
from slackwater._tables.saving import save_answers, save_table
from slackwater._tables.table import Table

if TYPE_CHECKING:
    from openai import OpenAI

log = logging.getLogger("slackwater")


class Export:
    """Of a batch that has ended. Without `schema`, the one in its first request is used."""

    def __init__(
        self,
        connection: Connection,
        status: Status,
        lines: Iterable[Line],
        schema: AnswerSchema | None,
    ) -> None:
        self._connection, self._status, self._lines = connection, status, lines
        self._endpoint = status.batch["endpoint"]
        self._schema = schema or self._schema_sent()
        if status.truncated:
            message = "Batch %s: %d answers ran into their token limit. retry() can raise it."
            log.warning(message, status.id, status.truncated)

    def table(self, table: Table) -> Any:
        table = self._rows_of(table)
        new = AnswerColumns(self._endpoint, self._schema, table.columns)
        return table.joined(new.kinds, new.rows(self._results()))

    def matrix(self) -> tuple[Any, Any]:
        if not self._endpoint.endswith("/embeddings"):
            raise ValueError(f"This batch ran {self._endpoint}, which gives no embeddings.")
        return to_matrix(self._results(), self._original().total)

    def save(self, table: Table | None, path: Path) -> int:
        """Returns how many rows have an error."""
        new = AnswerColumns(self._endpoint, self._schema, table.columns if table else ["custom_id"])
        if table:
            save_table(self._rows_of(table), new, new.rows(self._results()), path)
        else:
            results, again = tee(self._results())
            pairs = zip(results, new.rows(again), strict=True)
            save_answers(new, ({"custom_id": one.custom_id} | row for one, row in pairs), path)
        return new.failed

    def _results(self) -> Iterator[Result]:
        return parse_results(self._lines, self._schema)

    def _rows_of(self, table: Table) -> Table:
        original = self._original()
        return submitted_rows(table, metadata_of(original), original.total)

    def _original(self) -> Status:
        status = self._status
        while earlier := status.batch["slackwater"]["retry_of"]:
            status = parse_status(self._connection.get(f"/v1/batches/{earlier}"))
        return status

    def _schema_sent(self) -> AnswerSchema | None:
        if not self._endpoint.endswith(("/completions", "/responses")):
            return None
        try:
            request = self._connection.call(self._first_request)
        except SlackwaterError as error:
            if error.status_code != 404:
                raise
            message = (
                "Batch %s: its input file is gone. If it had a schema, pass that to get_batch()."
            )
            log.warning(message, self._status.id)
            return None
        body = request.get("body") if isinstance(request, dict) else None
        try:
            return AnswerSchema.in_body(body) if isinstance(body, dict) else None
        except ValueError:
            return None  # The engine has refused it too, and each row says so.

    def _first_request(self, api: "OpenAI") -> Any:
        from slackwater._reading import ANY_SIZE, read_values

        file_id = self._status.batch["input_file_id"]
        with (
            api.files.with_streaming_response.content(file_id) as reply,
            closing(read_values(_Download(reply.iter_bytes()), ANY_SIZE)) as values,
        ):
            found = next(values, None)
        return found[1] if isinstance(found, tuple) else None


class _Download:
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces

    def read(self, size: int, /) -> bytes:
        return next(self._pieces, b"")
