"""What a file shows by itself."""

from collections import Counter
from collections.abc import Callable, Iterable

from app.inputs.check.report import LISTED, Report
from app.inputs.reading import Problem, ProblemList, Readable, Request, read_requests
from slackwater._shared.requests.fields import SKIP_FIELD

# Without a server any name passes, and a file could have another on each line.
_MODELS_COUNTED = 100
_NEEDS_ONE_OF = {
    "/v1/chat/completions": ("messages",),
    "/v1/completions": ("prompt", "prompt_embeds"),
    "/v1/embeddings": ("input", "messages"),
    "/v1/responses": ("input",),
    "/v1/score": ("text_1", "data_1", "queries", "query"),
    "/v1/rerank": ("query",),
    "/v1/classify": ("input", "messages"),
}


def check_file(stream: Readable, endpoint: str | None = None) -> Report:
    """`endpoint` is one of ENDPOINTS, or None to take it from the file."""
    report = survey(read_requests(stream, endpoint=endpoint))
    report.notes.append("Models and prompt lengths are checked only with a server.")
    return report


def survey(
    items: Iterable[Request | Problem],
    examine: Callable[[Request], Problem | None] = lambda _: None,
) -> Report:
    """`examine` may find a further reason why a request would fail."""
    problems, warnings = ProblemList(LISTED), ProblemList(LISTED)
    models: Counter[str] = Counter()
    endpoint, requests = None, 0
    for item in items:
        if isinstance(item, Problem):
            problems.add(item)
            continue
        endpoint = item.endpoint
        requests += 1
        if item.model and (item.model in models or len(models) < _MODELS_COUNTED):
            models[item.model] += 1
        if warning := _lacks_prompt(item) or examine(item):
            warnings.add(warning)
    return Report(
        ok=not problems,
        endpoint=endpoint,
        requests=requests,
        models=models,
        problems=problems.first,
        problem_count=problems.total,
        warnings=warnings.first,
        warning_count=warnings.total,
    )


def _lacks_prompt(request: Request) -> Problem | None:
    fields = _NEEDS_ONE_OF[request.endpoint]
    if SKIP_FIELD in request.body or any(request.body.get(field) for field in fields):
        return None
    message = f'The body\'s "{fields[0]}" is missing or empty, and {request.endpoint} needs it.'
    return Problem("invalid_request", message, request.line, f"body.{fields[0]}")
