"""The input of a retry: the requests that an earlier batch failed, changed where that may help."""

import io
import json
from typing import Any

from app.infra.jsonlines import dump_line
from app.infra.services import Services
from app.ledger.models import Batch, State
from app.ledger.outcomes import dig
from app.ledger.results import RequestRow, read_all
from slackwater._shared.requests.fields import with_raised_limit
from slackwater._shared.results.validity import MISMATCH, TRUNCATED, WHITESPACE

_NOTE = "\n\nAn earlier answer to this was refused. {}\n"
_ADVICE = {
    TRUNCATED: "It was too long. Be brief.",
    WHITESPACE: "It never ended. Write the JSON on one line, with no whitespace.",
}
# Two retries take greedy decoding to the model's own distribution. Beyond that lies nonsense.
_WARMER_BY, _WARMEST = 0.5, 1.0
_NARROWING = ("top_k", "top_p", "min_p", "use_beam_search")


class RetryInput:
    """Those requests, as a file."""

    def __init__(self, services: Services, source: Batch, retry: Batch) -> None:
        states = [State.FAILED, State.TRUNCATED] if retry.retry_truncated else [State.FAILED]
        with_faults = bool(source.invalid) and not source.results_deleted
        self._pages = read_all(services, source, states, results=with_faults)
        self._max_tokens, self._page = retry.retry_max_tokens, io.BytesIO()

    def read(self, size: int, /) -> bytes:
        if chunk := self._page.read(size):
            return chunk
        self._page = io.BytesIO(b"".join(map(self._changed, next(self._pages, []))))
        return self._page.read(size)

    def _changed(self, row: RequestRow) -> bytes:
        request, outcome = row.request, json.loads(row.line or b"{}")
        if self._max_tokens:
            request["body"] = with_raised_limit(request["url"], request["body"], self._max_tokens)
        fault = outcome.get("response") and outcome["error"]
        # For an answer that was only cut short, a higher limit is change enough.
        if fault and not (self._max_tokens and fault["code"] == TRUNCATED):
            request["body"] = asked_again(request["body"], fault)
        return dump_line(request)


def asked_again(body: dict[str, Any], error: dict[str, str]) -> dict[str, Any]:
    """For a request whose answer was invalid, since the same one might fail alike.

    The model is told what was wrong, but is not shown its answer, which a small model would copy.
    """
    body = {name: value for name, value in body.items() if name not in _NARROWING}
    temperature = body.get("temperature", _WARMEST)
    if isinstance(temperature, int | float):
        body["temperature"] = max(temperature, min(temperature + _WARMER_BY, _WARMEST))
    if isinstance(seed := body.get("seed"), int) and seed >= 0:
        body["seed"] = (seed + 1) % 2**31
    fault = error["message"].removeprefix(MISMATCH)
    note = _NOTE.format(_ADVICE.get(error["code"], f"The check said: {fault}"))
    # A completion's prompt ends where the answer begins, so there is no place in it for a note.
    field = "messages" if "messages" in body else "input"
    if isinstance(turns := body.get(field), str):
        body[field] = _noted(turns, note, field)
    elif isinstance(turns, list) and turns and dig(turns[-1], "role") == "user":
        content = _noted(turns[-1].get("content"), note, field)
        body[field] = [*turns[:-1], turns[-1] | {"content": content}]
    return body


def _noted(content: Any, note: str, field: str) -> Any:
    """A note that has not helped is taken out, since naming a fault can draw a small model to it.

    Notes on other faults stay, so that mending one does not bring back another.
    """
    if isinstance(content, list):
        part = {"type": "text" if field == "messages" else "input_text", "text": note}
        return [kept for kept in content if kept != part] if part in content else [*content, part]
    if not isinstance(content, str):
        return content
    return content.replace(note, "") if note in content else content + note
