"""Keywords that go into each request's body."""

import difflib
from collections.abc import Iterable

from slackwater._shared.requests.fields import ANY_ROUTE

_OPTIONS = """
    api_key base_url completion_window deadline encoding endpoint first group_prefixes name
    queue_class sheet until_valid
""".split()  # noqa: SIM905
_MEANT = {
    "limit": "To try a few rows, pass first=.",
    "by": "Did you mean deadline?",
    "retries": "Did you mean until_valid?",
    "max_retries": "Did you mean until_valid?",
    "url": "Did you mean base_url or endpoint?",
    "system": "Put a system message in each request, or use submit_table().",
    "system_prompt": "submit_table() takes system=.",
    "schema": "Pass response_format=.",
}
_OTHERWISE = "A field that the contract lists under `requests.extra_fields` goes in extra_body=."


class BadKeyword(TypeError):
    pass


def check_keywords(keywords: Iterable[str]) -> None:
    for keyword in keywords:
        if keyword not in ANY_ROUTE:
            known = [*_OPTIONS, *ANY_ROUTE]
            close = difflib.get_close_matches(keyword, known, 1, 0.8)
            hint = _MEANT.get(keyword, f"Did you mean {close[0]}?" if close else _OTHERWISE)
            raise BadKeyword(f"There is no option {keyword!r}, and vLLM would ignore it. {hint}")
