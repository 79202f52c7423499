"""Logs, as text or as one JSON object a line. They hold ids, and never a prompt or a key."""

import json
import logging
import re
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType

_CONTEXT: ContextVar[Mapping[str, object]] = ContextVar("logs", default=MappingProxyType({}))
_IDS = {
    "batch_id": re.compile(r"\bbatch_[0-9a-f]{32}\b"),
    "file_id": re.compile(r"\bfile-[0-9a-f]{32}\b"),
}
_SECRETS = re.compile(
    r"\bsw-[\w-]{20,}|\bwhsec_[\w+/=]{20,}|(?<=Bearer )[^\s'\"]+|(?<=://)[^\s/@:]*:[^\s/@]+(?=@)"
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")

# An error's message may quote whatever was being handled. These speak of machines or of code.
_QUOTABLE = {
    *("OSError", "MemoryError", "ImportError", "NameError", "AttributeError", "ExceptionGroup"),
    *("OperationalError", "InterfaceError", "TimeoutError", "LeaseLost", "IllegalMove"),
}
_QUOTABLE_PACKAGES = ("obstore", "redis", "kombu", "billiard")


def start(level: int, *, as_json: bool) -> None:
    """Slackwater's own events from `level` up, and only the warnings of libraries."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    threading.excepthook = _log_thread_failure
    for package in ("app", "workers"):
        logging.getLogger(package).setLevel(level)


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        logging.getLogger(__name__).error("A thread failed", exc_info=failure.exc_value)


@contextmanager
def context(**fields: object) -> Iterator[None]:
    """Add fields to whatever is logged in the block, and in the tasks that it starts."""
    token = _CONTEXT.set({**_CONTEXT.get(), **fields})
    try:
        yield
    finally:
        _CONTEXT.reset(token)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = _message(record)
        moment = datetime.fromtimestamp(record.created, UTC)
        entry = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": message,
            **{name: found[0] for name, id in _IDS.items() if (found := id.search(message))},
            **_CONTEXT.get(),
        }
        if error := _error(record):
            entry["traceback"] = _traceback(error)
        return json.dumps(entry, default=str)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = _message(record)
        unsaid = (f"{k}={v}" for k, v in _CONTEXT.get().items() if str(v) not in message)
        words = (self.formatTime(record, "%Y-%m-%d %H:%M:%S"), record.levelname, message, *unsaid)
        # What a caller sent must neither forge a line nor drive the terminal.
        line = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], " ".join(words))
        error = _error(record)
        return f"{line}\n{_traceback(error)}" if error else line


def _error(record: logging.LogRecord) -> BaseException | None:
    return record.exc_info[1] if record.exc_info else None


def _message(record: logging.LogRecord) -> str:
    message = record.getMessage()
    if (error := _error(record)) and not _is_quotable(error):
        # Celery and asyncio repeat the error in their own message.
        message = message.replace(repr(error), type(error).__name__)
    return _SECRETS.sub("[secret]", message)


def _is_quotable(error: BaseException) -> bool:
    return any(
        kind.__name__ in _QUOTABLE or kind.__module__.startswith(_QUOTABLE_PACKAGES)
        for kind in type(error).__mro__
    )


def _traceback(error: BaseException) -> str:
    return _SECRETS.sub("[secret]", "".join(_chain(error, set()))).rstrip()


def _chain(error: BaseException, seen: set[int]) -> Iterator[str]:
    seen.add(id(error))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    parts = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for earlier in filter(None, (cause, *parts)):
        if id(earlier) not in seen:
            yield from _chain(earlier, seen)
            yield "\nThat led to:\n\n"
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    said = error if _is_quotable(error) else "[withheld, since it could quote a prompt]"
    yield f"{type(error).__qualname__}: {said}\n"
