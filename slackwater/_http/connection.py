"""HTTP to the service, with the patience to outlast a restart."""

import functools
import json
import logging
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import tenacity

from slackwater._http.errors import SlackwaterError
from slackwater._http.threads import sleep

if TYPE_CHECKING:
    from httpx2 import Client, Response

T = TypeVar("T")
log = logging.getLogger("slackwater")

DEFAULT_URL = "http://127.0.0.1:8080"
# A service that has answered before is probably restarting. One that never has is probably at
# another address, and the user wants to hear that soon.
PATIENCE_SECONDS = 600.0
FIRST_CONTACT_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 3.0
READ_SECONDS = 60.0
PASSING_STATUSES = {408, 500, 502, 503, 504}
# A 500 may be a fault that no waiting cures.
TRIES_AFTER_500 = 4
THIS_MACHINE = ("all://localhost", "all://127.0.0.1", "all://[::1]", "all://0.0.0.0")


class Connection:
    def __init__(self, base_url: str | None = None, api_key: str | None = None) -> None:
        url = base_url or os.environ.get("SLACKWATER_URL") or DEFAULT_URL
        self.url = url.rstrip("/").removesuffix("/v1")
        if urlsplit(url).scheme not in {"http", "https"}:
            raise SlackwaterError(f"The service's URL must start with http:// or https://: {url}")
        self._api_key = (api_key or os.environ.get("SLACKWATER_API_KEY", "")).strip() or "none"
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            # The HTTP client's own complaint would quote the key.
            raise SlackwaterError("The API key holds a character that no key has.")
        self._has_answered = False

    def __reduce__(self) -> tuple[type["Connection"], tuple[str, str]]:
        return type(self), (self.url, self._api_key)

    @functools.cached_property
    def _client(self) -> "Client":
        import httpx2  # Server processes and `--help` should not pay for it.

        return httpx2.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self._api_key}"},
            timeout=httpx2.Timeout(PATIENCE_SECONDS, connect=5.0),
            follow_redirects=True,
            # A proxy from the environment cannot reach this machine, and must not get the key.
            mounts=dict.fromkeys(THIS_MACHINE),
        )

    def get(self, path: str, deadline: float = math.inf, **query: object) -> Any:
        """Raises `TimeoutError` if the service is still away at `deadline` (`time.monotonic`)."""
        timeout = min(READ_SECONDS, max(deadline - time.monotonic(), 1.0))
        return self.send("GET", path, deadline, params=given(query), timeout=timeout)

    def post(self, path: str, **fields: object) -> Any:
        return self.send("POST", path, json=given(fields))

    def send(self, method: str, path: str, deadline: float = math.inf, **content: Any) -> Any:
        """`content` is as httpx takes it. A change takes effect once, however often it is sent."""
        once = {"Idempotency-Key": uuid.uuid4().hex}
        request = functools.partial(self._client.request, method, path, headers=once, **content)
        return self.call(lambda: self._checked(request()), deadline).json()

    def download(self, file_id: str, read: Callable[[Iterator[bytes]], T]) -> T:
        """`read` takes the file's content in chunks. After a break it is called again."""

        def request() -> T:
            with self._client.stream("GET", f"/v1/files/{file_id}/content") as reply:
                return read(self._checked(reply).iter_bytes())

        return self.call(request)

    def call(self, request: Callable[[], T], deadline: float = math.inf) -> T:
        """Repeat `request` until the service answers or refuses it."""
        import httpx2

        patience = PATIENCE_SECONDS if self._has_answered else FIRST_CONTACT_SECONDS
        failures: list[tuple[float, int | None]] = []

        def is_passing(error: BaseException) -> bool:
            failures.append((time.monotonic(), status := getattr(error, "status_code", None)))
            if len(failures) == 3 and self._has_answered:
                log.warning("Slackwater at %s is not answering; waiting for it.", self.url)
            return (
                (isinstance(error, httpx2.RequestError) or status in PASSING_STATUSES)
                and sum(code == 500 for _, code in failures) < TRIES_AFTER_500
                and time.monotonic() - failures[0][0] <= patience
            )

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_passing),
            stop=lambda _: time.monotonic() >= deadline,
            wait=tenacity.wait_random_exponential(0.2, max=LONGEST_PAUSE_SECONDS, min=0.1),
            # This sleep raises once an asyncio caller has cancelled.
            sleep=sleep,
            before=lambda _: sleep(0),
        )
        unreachable = f"Cannot reach Slackwater at {self.url}"
        try:
            reply = retrying(request)
        except tenacity.RetryError as late:
            raise TimeoutError(f"{unreachable} ({late.last_attempt.exception()}).") from late
        except httpx2.RequestError as error:
            advice = "Start it with `slackwater serve --backend URL`, or set SLACKWATER_URL."
            raise SlackwaterError(f"{unreachable} ({error}). {advice}") from error
        self._has_answered = True
        return reply

    def _checked(self, reply: "Response") -> "Response":
        if reply.is_success:
            return reply
        status = reply.status_code
        try:
            message = json.loads(reply.read())["error"]["message"]
        except (ValueError, LookupError, TypeError):
            message = f"{self.url} answered HTTP {status}. Is that Slackwater's address?"
        hint = " Set SLACKWATER_API_KEY." if status == 401 else ""
        raise SlackwaterError(f"{message}{hint}", status)


def given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def poll_pauses() -> Iterator[float]:
    """Short at first, so that a small job returns promptly."""
    pause = 0.05
    while True:
        yield pause
        pause = min(pause * 1.3, 1.0)
