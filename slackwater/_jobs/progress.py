"""Progress on standard error: a bar in a terminal or notebook, plain lines anywhere else."""

import math
import sys
import time
from typing import Any, Protocol

from tqdm import tqdm

from slackwater._shared import text as _text
from slackwater._shared.results.status import Status

SECONDS_BETWEEN_LINES = 10.0
# The service's rate and ETA stand in for tqdm's, which know only what this process saw.
BAR_LAYOUT = "{desc} {percentage:3.0f}%|{bar:20}| {n:,}/{total:,}{postfix}"


class Progress(Protocol):
    def show(self, status: Status) -> None: ...
    def close(self) -> None: ...


def job_progress() -> Progress:
    return Bar() if _is_watched() else Lines()


def upload_bar(size: int) -> "tqdm[Any]":
    return tqdm(
        desc="uploading",
        total=size,
        unit="B",
        unit_scale=True,
        leave=False,
        disable=not _is_watched(),
    )


class Bar:
    def __init__(self) -> None:
        self._bar: tqdm[Any] = tqdm(bar_format="{desc}{postfix}", dynamic_ncols=True)

    def show(self, status: Status) -> None:
        if status.total:
            self._bar.total, self._bar.bar_format = status.total, BAR_LAYOUT
        outlook = status.forecast.outlook if status.forecast else "on_time"
        self._bar.colour = {"at_risk": "yellow", "late": "red"}.get(outlook)
        self._bar.n = status.completed + status.failed
        self._bar.set_description_str(_text.state(status), refresh=False)
        self._bar.set_postfix_str(", ".join(_text.remarks(status)))

    def close(self) -> None:
        self._bar.close()


class Lines:
    def __init__(self) -> None:
        self._state = ""
        self._shown_at = -math.inf

    def show(self, status: Status) -> None:
        state, now = _text.state(status), time.monotonic()
        if state != self._state or now - self._shown_at >= SECONDS_BETWEEN_LINES:
            self._state, self._shown_at = state, now
            facts = [_text.tally(status)] if status.total else []
            details = ", ".join(facts + _text.remarks(status))
            print(f"{status.id} {state} {details}".rstrip(), file=sys.stderr, flush=True)

    def close(self) -> None:
        pass


def _is_watched() -> bool:
    # tqdm's text bar works in every notebook; its widget needs ipywidgets.
    return sys.stderr.isatty() or "ipykernel" in sys.modules
