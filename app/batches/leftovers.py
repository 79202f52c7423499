"""The input of a retry."""

import io
import json

from app.infra.jsonlines import dump_line
from app.infra.services import Services
from app.ledger.models import Batch, State
from app.ledger.results import read_inputs

_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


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
        body = request["body"]
        usual = "max_output_tokens" if request["url"].endswith("/responses") else "max_tokens"
        for name in [name for name in _LIMIT_FIELDS if name in body] or [usual]:
            own = body.get(name)
            body[name] = max(self._max_tokens, own if isinstance(own, int) else 0)
        return dump_line(request)
