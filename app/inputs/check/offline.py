"""What a file shows by itself."""

from collections import Counter
from collections.abc import Callable, Iterable

from app.inputs.check.report import LISTED, CheckReport
from app.inputs.reading import read_requests
from app.inputs.reading.endpoints import PROMPT_FIELDS
from app.inputs.reading.envelope import RequestLine
from slackwater._shared.reading import Readable
from slackwater._shared.reading.problems import InputProblem, ProblemList
from slackwater._shared.requests.fields import SKIP_FIELD

# Without a server any name passes, and a file could have another on each line.
_MODELS_COUNTED = 100


def check_file(stream: Readable, endpoint: str | None = None) -> CheckReport:
    """`endpoint` is one of ENDPOINTS, or None to take it from the file."""
    report = survey(read_requests(stream, endpoint=endpoint))
    report.notes.append("Models and prompt lengths are checked only with a server.")
    return report


def survey(
    items: Iterable[RequestLine | InputProblem],
    examine: Callable[[RequestLine], InputProblem | None] = lambda _: None,
) -> CheckReport:
    """`examine` may find a further reason why a request would fail."""
    problems, warnings = ProblemList(LISTED), ProblemList(LISTED)
    models: Counter[str] = Counter()
    endpoint, requests = None, 0
    for item in items:
        if isinstance(item, InputProblem):
            problems.add(item)
            continue
        endpoint = item.endpoint
        requests += 1
        if item.model and (item.model in models or len(models) < _MODELS_COUNTED):
            models[item.model] += 1
        if warning := _lacks_prompt(item) or examine(item):
            warnings.add(warning)
    return CheckReport(
        ok=not problems,
        endpoint=endpoint,
        requests=requests,
        models=models,
        problems=problems.first,
        problem_count=problems.total,
        warnings=warnings.first,
        warning_count=warnings.total,
    )


def _lacks_prompt(request: RequestLine) -> InputProblem | None:
    fields = PROMPT_FIELDS[request.endpoint]
    if SKIP_FIELD in request.body or any(request.body.get(field) for field in fields):
        return None
    message = f'The body\'s "{fields[0]}" is missing or empty, and {request.endpoint} needs it.'
    return InputProblem("invalid_request", message, request.line, f"body.{fields[0]}")
