"""Progress on standard error: a bar in a terminal or notebook, plain lines anywhere else."""

import math
import sys
import time
from collections.abc import Iterator
from html import escape
from typing import Any

from tqdm import tqdm

from slackwater._shared import text
from slackwater._shared.results.status import Status

SECONDS_BETWEEN_LINES = 10.0
# The service's rate and ETA stand in for tqdm's, which know only what this process saw.
BAR_LAYOUT = "{desc} {percentage:3.0f}%|{bar:20}| {n:,}/{total:,}{postfix}"


def shown(polls: Iterator[Status]) -> Iterator[Status]:
    """Each status is shown as it passes."""
    return _with_bar(polls) if _is_watched() else _with_lines(polls)


def upload_bar(size: int) -> "tqdm[Any]":
    hidden = not _is_watched()
    return tqdm(
        desc="uploading", total=size, unit="B", unit_scale=True, leave=False, disable=hidden
    )


def as_html(status: Status) -> str:
    """How a notebook shows a job."""
    done = status.completed + status.failed
    summary = ", ".join([text.state(status), text.tally(status), *text.remarks(status)])
    notes = "".join(f"<li>{escape(str(note))}</li>" for note in (*status.warnings, *status.errors))
    return (
        f"<div><b>{escape(status.name or 'Batch')}</b> <code>{escape(status.id)}</code><br>"
        f'<progress value="{done}" max="{status.total or 1}"></progress> {escape(summary)}'
        f"{notes and f'<ul>{notes}</ul>'}</div>"
    )


def _with_bar(polls: Iterator[Status]) -> Iterator[Status]:
    with tqdm(bar_format="{desc}{postfix}", dynamic_ncols=True) as bar:
        for status in polls:
            if status.total:
                bar.total, bar.bar_format = status.total, BAR_LAYOUT
            outlook = status.forecast.outlook if status.forecast else "on_time"
            bar.colour = {"at_risk": "yellow", "late": "red"}.get(outlook)
            bar.n = status.completed + status.failed
            bar.set_description_str(text.state(status), refresh=False)
            bar.set_postfix_str(", ".join(text.remarks(status)))
            yield status


def _with_lines(polls: Iterator[Status]) -> Iterator[Status]:
    shown_state, shown_at = "", -math.inf
    for status in polls:
        state, now = text.state(status), time.monotonic()
        if state != shown_state or now - shown_at >= SECONDS_BETWEEN_LINES:
            shown_state, shown_at = state, now
            facts = [text.tally(status)] if status.total else []
            details = ", ".join(facts + text.remarks(status))
            print(f"{status.id} {state} {details}".rstrip(), file=sys.stderr, flush=True)
        yield status


def _is_watched() -> bool:
    # tqdm's text bar works in every notebook; its widget needs ipywidgets.
    return sys.stderr.isatty() or "ipykernel" in sys.modules
