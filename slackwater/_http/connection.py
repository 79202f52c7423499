"""HTTP to the service, through the `openai` client, with the patience to outlast a restart."""

import functools
import logging
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast
from urllib.parse import urlsplit

import tenacity

from slackwater._http.errors import SlackwaterError
from slackwater._http.threads import sleep

if TYPE_CHECKING:
    from openai import APIError, OpenAI, RequestOptions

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
    def _openai(self) -> "OpenAI":
        # It takes a second to import, which server processes and `--help` should not pay.
        import openai

        # It would otherwise fill these from variables that the user has set for OpenAI.
        headers: dict[str, Any] = {
            "Authorization": f"Bearer {self._api_key}",
            "OpenAI-Organization": openai.omit,
            "OpenAI-Project": openai.omit,
        }
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self._api_key,
            default_headers=headers,
            max_retries=0,
            # A proxy from the environment cannot reach this machine, and must not get the key.
            http_client=openai.DefaultHttpxClient(mounts=dict.fromkeys(THIS_MACHINE)),
        )

    def get(self, path: str, deadline: float = math.inf, **query: object) -> Any:
        """Raises `TimeoutError` if the service is still away at `deadline` (`time.monotonic`)."""
        params = given(query)

        def request(api: "OpenAI") -> object:
            timeout = min(READ_SECONDS, max(deadline - time.monotonic(), 1.0))
            options: RequestOptions = {"params": params, "timeout": timeout}
            return api.get(self.url + path, cast_to=object, options=options)

        return self.call(request, deadline)

    def patch(self, path: str, **fields: object) -> Any:
        body = given(fields)
        return self.call(lambda api: api.patch(self.url + path, cast_to=object, body=body))

    def post(self, path: str, **fields: object) -> Any:
        body, headers = given(fields), once()
        return self.call(
            lambda api: api.post(
                self.url + path, cast_to=object, body=body, options={"headers": headers}
            )
        )

    def delete(self, path: str, **query: object) -> None:
        """What is not there counts as deleted, since an earlier reply may have been lost."""
        options: RequestOptions = {"params": query}
        try:
            self.call(lambda api: api.delete(self.url + path, cast_to=object, options=options))
        except SlackwaterError as error:
            if error.status_code != 404:
                raise

    def download(self, file_id: str, read: Callable[[Iterator[bytes]], T]) -> T:
        """`read` takes the file's content in chunks. After a break it is called again."""

        def request(api: "OpenAI") -> T:
            with api.files.with_streaming_response.content(file_id) as reply:
                return read(reply.iter_bytes())

        return self.call(request)

    def call(self, request: Callable[["OpenAI"], T], deadline: float = math.inf) -> T:
        """Repeat `request` until the service answers or refuses it."""
        import openai

        errors = (openai.APIConnectionError, openai.APIStatusError)
        failures: list[tuple[float, int | None]] = []

        def is_passing(error: BaseException) -> bool:
            status = getattr(error, "status_code", None)
            failures.append((time.monotonic(), status))
            patience = PATIENCE_SECONDS if self._has_answered else FIRST_CONTACT_SECONDS
            return (
                isinstance(error, errors)
                and (status is None or status in PASSING_STATUSES)
                and sum(code == 500 for _, code in failures) < TRIES_AFTER_500
                and time.monotonic() - failures[0][0] <= patience
            )

        def warn(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 3 and self._has_answered:
                log.warning("Slackwater at %s is not answering; waiting for it.", self.url)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_passing),
            stop=lambda _: time.monotonic() >= deadline,
            wait=tenacity.wait_random_exponential(0.2, max=LONGEST_PAUSE_SECONDS, min=0.1),
            # This sleep raises once an asyncio caller has cancelled.
            sleep=sleep,
            before=lambda _: sleep(0),
            before_sleep=warn,
        )
        try:
            reply = retrying(request, self._openai)
        except tenacity.RetryError as late:
            last = cast("APIError", late.last_attempt.exception())
            raise TimeoutError(self._explain(last)) from last
        except errors as error:
            raise SlackwaterError(self._explain(error), failures[-1][1]) from error
        self._has_answered = True
        return reply

    def _explain(self, error: "APIError") -> str:
        if (status := getattr(error, "status_code", None)) is None:
            return (
                f"Cannot reach Slackwater at {self.url} ({error.__cause__ or error}). "
                "Start it with `slackwater serve --backend URL`, or set SLACKWATER_URL."
            )
        if not (isinstance(error.body, dict) and "message" in error.body):
            return f"{self.url} answered HTTP {status}. Is that Slackwater's address?"
        hint = " Set SLACKWATER_API_KEY." if status == 401 else ""
        return f"{error.body['message']}{hint}"


def given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def once() -> dict[str, str]:
    """Headers that make a call take effect once, however often it is repeated."""
    return {"Idempotency-Key": uuid.uuid4().hex}


def poll_pauses() -> Iterator[float]:
    """Short at first, so that a small job returns promptly."""
    pause = 0.05
    while True:
        yield pause
        pause = min(pause * 1.3, 1.0)
