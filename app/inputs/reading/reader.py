"""From a stream of bytes to requests and problems."""

import tempfile
from collections.abc import Callable, Collection, Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from app.contract.guard import ENGINE_FIELDS
from app.inputs.reading.endpoints import engine_path
from app.inputs.reading.envelope import Envelopes, RequestLine, ServedModels, custom_id_of
from app.inputs.reading.repeats import RepeatFinder
from slackwater._shared.reading import Readable, read_values
from slackwater._shared.reading.limits import ReadLimits
from slackwater._shared.reading.problems import InputProblem, Refusal
from slackwater._shared.requests.fields import FIELDS, why_ignored

_DEFAULT_LIMITS = ReadLimits()
# Any other field beside the body is the user's own note, such as a row's label.
_SETTINGS = frozenset(
    """
    bad_words best_of chat_template_kwargs dimensions echo encoding_format extra_body
    frequency_penalty guided_choice guided_grammar guided_json guided_regex ignore_eos instructions
    logit_bias logprobs max_completion_tokens max_new_tokens max_output_tokens max_tokens min_p
    min_tokens n parallel_tool_calls presence_penalty prompt_logprobs reasoning_effort
    repetition_penalty response_format seed stop stop_sequences stop_token_ids structured_outputs
    system system_prompt temperature tool_choice tools top_k top_logprobs top_n top_p
    truncate_prompt_tokens
    """.split()  # noqa: SIM905
)


def read_requests(
    stream: Readable,
    *,
    endpoint: str | None = None,
    models: ServedModels | None = None,
    extra_fields: Collection[str] | None = None,
    limits: ReadLimits = _DEFAULT_LIMITS,
    scratch: Path | None = None,
    on_progress: Callable[[int], None] = lambda _: None,
) -> Generator[RequestLine | InputProblem, None, None]:
    """Each request in file order, and each problem. Content never raises; the stream may.

    The file is good only if the iterator ends without a problem: repeated ids come last.
    `endpoint` is one of ENDPOINTS, or None to take it from the file. Without `models`, any model
    passes. `extra_fields` are the contract's. `scratch` is a folder for temporary files, which
    leave no name behind. `on_progress` is as for `read_values`.
    """
    envelopes = Envelopes(endpoint, models, limits.max_depth)
    # The contract decides on the engine's own controls, for each request alone.
    allowed = ENGINE_FIELDS.union(extra_fields or ())
    count = 0
    with (
        tempfile.TemporaryFile(dir=scratch) as ids,
        closing(read_values(stream, limits, scratch, on_progress)) as rows,
    ):
        finder = RepeatFinder(ids)
        for count, row in enumerate(rows, 1):
            if count > limits.max_requests:
                message = f"The file has more than {limits.max_requests:,} requests. Split it."
                line = row.line if isinstance(row, InputProblem) else row[0]
                yield InputProblem("too_many_tasks", message, line)
                return
            if isinstance(row, InputProblem):
                yield row
                continue
            line, value = row
            try:
                custom_id = custom_id_of(value)
                finder.add(custom_id, line)
                # It comes before any problem with its keys, since it shows the file's endpoint.
                yield (request := envelopes.open(line, custom_id, value))
                _refuse_ignored_keys(request, value, allowed)
            except Refusal as refusal:
                yield refusal.at(line)
        yield from finder.repeats()
    if count == 0:
        yield InputProblem("empty_file", "The file holds no requests.")


def _refuse_ignored_keys(
    request: RequestLine, row: dict[str, Any], allowed: Collection[str]
) -> None:
    """The engine would ignore them, and so answer another question."""
    endpoint, body = request.endpoint, request.body
    for name in sorted(_SETTINGS.intersection(row)):
        if row[name] not in (None, body.get(name)):
            message = (
                f'"{name}" stands beside "body", where it would be ignored. Move it into '
                '"body", or give it another name if it is a note of your own.'
            )
            raise Refusal("unknown_parameter", message, name)
    path = engine_path(endpoint, body)
    if cause := why_ignored(path if path in FIELDS else endpoint, body, allowed):
        advice = "If your engine reads it, the contract can list it in requests.extra_fields."
        raise Refusal("unknown_parameter", f"{cause} {advice}", "body")
