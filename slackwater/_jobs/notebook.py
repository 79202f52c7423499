"""How a notebook shows a job."""

from html import escape

from slackwater._shared import text as _text
from slackwater._shared.results.status import Status


def as_html(status: Status) -> str:
    done = status.completed + status.failed
    summary = ", ".join([_text.state(status), _text.tally(status), *_text.remarks(status)])
    notes = "".join(f"<li>{escape(str(note))}</li>" for note in (*status.warnings, *status.errors))
    return (
        f"<div><b>{escape(status.name or 'Batch')}</b> <code>{escape(status.id)}</code><br>"
        f'<progress value="{done}" max="{status.total or 1}"></progress> {escape(summary)}'
        f"{notes and f'<ul>{notes}</ul>'}</div>"
    )
