"""From a stream of bytes to requests and problems."""

import tempfile
from collections.abc import Callable, Collection, Generator
from contextlib import closing
from pathlib import Path

from app.inputs.reading.envelope import Envelopes, Models, Request, custom_id_of
from app.inputs.reading.ignored import IgnoredKeys
from app.inputs.reading.repeats import RepeatFinder
from slackwater._shared.reading import Readable, read_values
from slackwater._shared.reading.limits import Limits
from slackwater._shared.reading.problems import Problem, Refusal

_DEFAULT_LIMITS = Limits()


def read_requests(
    stream: Readable,
    *,
    endpoint: str | None = None,
    models: Models | None = None,
    extra_fields: Collection[str] | None = None,
    limits: Limits = _DEFAULT_LIMITS,
    scratch: Path | None = None,
    on_progress: Callable[[int], None] = lambda _: None,
) -> Generator[Request | Problem, None, None]:
    """Each request in file order, and each problem. Content never raises; the stream may.

    The file is good only if the iterator ends without a problem: repeated ids come last.
    `endpoint` is one of ENDPOINTS, or None to take it from the file. Without `models`, any model
    passes. `extra_fields` are the contract's. `scratch` is a folder for temporary files, which
    leave no name behind. `on_progress` is as for `read_values`.
    """
    envelopes = Envelopes(endpoint, models, limits.max_depth)
    ignored = IgnoredKeys(extra_fields or ())
    count = 0
    with (
        tempfile.TemporaryFile(dir=scratch) as ids,
        closing(read_values(stream, limits, scratch, on_progress)) as rows,
    ):
        finder = RepeatFinder(ids)
        for count, row in enumerate(rows, 1):
            if count > limits.max_requests:
                message = f"The file has more than {limits.max_requests:,} requests. Split it."
                line = row.line if isinstance(row, Problem) else row[0]
                yield Problem("too_many_tasks", message, line)
                return
            if isinstance(row, Problem):
                yield row
                continue
            line, value = row
            try:
                custom_id = custom_id_of(value)
                finder.add(custom_id, line)
                # It comes before any problem with its keys, since it shows the file's endpoint.
                yield (request := envelopes.open(line, custom_id, value))
                ignored.refuse(request.endpoint, value, request.body)
            except Refusal as refusal:
                yield refusal.at(line)
        yield from finder.repeats()
    if count == 0:
        yield Problem("empty_file", "The file holds no requests.")
