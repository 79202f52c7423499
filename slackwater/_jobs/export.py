"""A batch's results as a table, a matrix or a file."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice, tee
from typing import Any, TypeVar

from slackwater._http.connection import Connection
from slackwater._http.errors import ignoring
from slackwater._http.lines import lineage
from slackwater._shared.requests.rows import body_of
from slackwater._shared.results.result import Line, Result
from slackwater._shared.results.schema import AnswerSchema, parse_results
from slackwater._shared.results.status import Status, metadata_of
from slackwater._shared.tables import matching
from slackwater._shared.tables.answers import AnswerColumns, to_matrix
from slackwater._shared.tables.files import ChunkStream
from slackwater._shared.tables.fingerprint import METADATA_KEY, Fingerprint
from slackwater._shared.tables.saving import Location, save_table
from slackwater._shared.tables.table import Record, Table

T = TypeVar("T")
log = logging.getLogger("slackwater")

# So many failures are held in memory while looking for an answer that shows which columns to make.
_MOST_SAMPLED = 10_000
_GONE: str | None = "The batch's input file is gone, so nothing shows that these are its rows."


class Export:
    """Of a batch that has ended. Without `schema`, the one in its first request is used."""

    def __init__(
        self,
        connection: Connection,
        status: Status,
        lines: Iterable[Line],
        schema: AnswerSchema | None,
        fingerprint: str | None,
    ) -> None:
        self._connection, self._status = connection, status
        self._original = lineage(connection, status)[-1]
        self._endpoint = status.batch["endpoint"]
        self._schema = schema or self._schema_sent()
        self._results = parse_results(lines, self._schema)
        saved = fingerprint or metadata_of(self._original).get(METADATA_KEY)
        self._fingerprint = Fingerprint(**json.loads(saved)) if saved else None
        if status.truncated:
            message = "Batch %s: %d answers ran into their token limit. retry() can raise it."
            log.warning(message, status.id, status.truncated)

    def table(self, table: Table) -> Any:
        table = self._rows_sent(table)
        new = self._columns(table)
        return table.joined(new.kinds, new.rows(self._results))

    def matrix(self) -> tuple[Any, Any]:
        if not self._endpoint.endswith("/embeddings"):
            raise ValueError(f"This batch ran {self._endpoint}, which gives no embeddings.")
        return to_matrix(self._results, self._original.total)

    def save(self, table: Table | None, path: Location) -> int:
        """Returns how many rows have no answer."""
        if table:
            table = self._rows_sent(table)
        else:
            self._results, again = tee(self._results)
            table = _CustomIds(again)
        new = self._columns(table)
        save_table(table, new.kinds, new.rows(self._results), path)
        return new.failed

    def _columns(self, table: Table) -> AnswerColumns:
        shares_errors = bool(self._fingerprint and self._fingerprint.shares_errors)
        return AnswerColumns(
            table, self._endpoint, self._schema, sample=self._sample(), shares_errors=shares_errors
        )

    def _sample(self) -> Result | None:
        seen = []
        for result in islice(self._results, _MOST_SAMPLED):
            seen.append(result)
            if not result.error:
                break
        self._results = chain(seen, self._results)
        return seen[-1] if seen else None

    def _rows_sent(self, table: Table) -> Table:
        """The rows of `table` that the batch answers. Raises `ValueError` if they are others."""
        if saved := self._fingerprint:
            table = saved.rows_sent(table)
            cause = saved.mismatch(table)
            if not cause and saved.covers(table):
                return table
            if saved.cells:
                raise ValueError(cause)
        total = self._original.total
        cause = self._read_requests(lambda lines: matching.mismatch(table, lines, total), _GONE)
        if cause:
            raise ValueError(cause)
        return table

    def _schema_sent(self) -> AnswerSchema | None:
        if not self._endpoint.endswith(("/completions", "/responses")):
            return None
        request: Any = self._read_requests(lambda requests: next(requests, {}), None)
        if request is None:
            message = (
                "Batch %s: its input file is gone. If it had a schema, pass that to get_batch()."
            )
            log.warning(message, self._status.id)
            return None
        try:
            return AnswerSchema.in_body(body_of(request))
        except (ValueError, TypeError, KeyError):
            return None  # The engine has refused it too, and each row says so.

    def _read_requests(self, use: Callable[[Iterator[Any]], T], if_gone: T) -> T:
        """Give `use` the lines of the input file, as it was uploaded."""
        from slackwater._shared.reading import ANY_SIZE, read_values

        def read(chunks: Iterator[bytes]) -> T:
            with closing(read_values(ChunkStream(chunks), ANY_SIZE)) as values:
                return use(found[1] for found in values if isinstance(found, tuple))

        with ignoring(404):
            return self._connection.download(self._status.batch["input_file_id"], read)
        return if_gone


class _CustomIds(Table):
    """Stands in for the table of a batch that is saved without one. It can be read once."""

    is_all_text = True

    def __init__(self, results: Iterator[Result]) -> None:
        self.columns, self._results = ["custom_id"], results

    def _read(self, columns: Sequence[str]) -> Iterator[Record]:
        return ({"custom_id": result.custom_id} for result in self._results)
