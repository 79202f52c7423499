"""The input of a retry."""

import io
import json

from app.infra.jsonlines import dump_line
from app.infra.services import Services
from app.ledger.models import Batch, State
from app.ledger.results import read_inputs
from slackwater._fields import with_raised_limit


class Leftovers:
    """The requests that an earlier batch failed, as a file."""

    def __init__(self, services: Services, source: Batch, retry: Batch) -> None:
        states = [State.FAILED, State.TRUNCATED] if retry.retry_truncated else [State.FAILED]
        self._pages = read_inputs(services, source, states)
        self._max_tokens = retry.retry_max_tokens
        self._page = io.BytesIO()

    def read(self, size: int, /) -> bytes:
        if chunk := self._page.read(size):
            return chunk
        self._page = io.BytesIO(b"".join(self._raised(row.line) for row in next(self._pages, ())))
        return self._page.read(size)

    def close(self) -> None:
        self._page.close()

    def _raised(self, line: bytes) -> bytes:
        if self._max_tokens is None:
            return line
        request = json.loads(line)
        request["body"] = with_raised_limit(request["url"], request["body"], self._max_tokens)
        return dump_line(request)
