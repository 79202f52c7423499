"""The input of a retry."""

import io
import json
from collections.abc import Iterator

from app.batches.asking_again import asked_again
from app.infra.jsonlines import dump_line
from app.infra.services import Services
from app.ledger.exchanges import read_exchanges
from app.ledger.models import Batch, State
from app.ledger.results import read_inputs
from slackwater._shared.requests.fields import with_raised_limit
from slackwater._shared.results.validity import TRUNCATED


class RetryInput:
    """The requests that an earlier batch failed, as a file."""

    def __init__(self, services: Services, source: Batch, retry: Batch) -> None:
        self._pages = _pages(services, source, retry)
        self._page = io.BytesIO()

    def read(self, size: int, /) -> bytes:
        if chunk := self._page.read(size):
            return chunk
        self._page = io.BytesIO(next(self._pages, b""))
        return self._page.read(size)

    def close(self) -> None:
        self._page.close()


def _pages(services: Services, source: Batch, retry: Batch) -> Iterator[bytes]:
    states = [State.FAILED, State.TRUNCATED] if retry.retry_truncated else [State.FAILED]
    limit = retry.retry_max_tokens
    if source.invalid and not source.results_deleted:
        for exchanges in read_exchanges(services, source, states):
            yield b"".join(_changed(row.line, limit, result) for row, result in exchanges)
    else:
        for rows in read_inputs(services, source, states):
            yield b"".join(_changed(row.line, limit) if limit else row.line for row in rows)


def _changed(line: bytes, max_tokens: int | None, result: bytes = b"{}") -> bytes:
    request, outcome = json.loads(line), json.loads(result)
    if max_tokens:
        request["body"] = with_raised_limit(request["url"], request["body"], max_tokens)
    fault = outcome.get("response") and outcome["error"]
    # For an answer that was only cut short, a higher limit is change enough.
    if fault and not (max_tokens and fault["code"] == TRUNCATED):
        request["body"] = asked_again(request["body"], fault)
    return dump_line(request)
