"""The routes that a batch can run, and the ways people spell them."""

import re
from collections.abc import Mapping
from typing import Any

ENDPOINTS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/responses",
    "/v1/score",
    "/v1/rerank",
    "/v1/classify",
)

# The host is never contacted, so a full URL says no more than its path. Another version than v1
# is another vendor's API, whose bodies may mean something else; only rerank has a v2 in vLLM.
_SPELLING = re.compile(
    r"(?:https?://[^/]+)?/*(?:openai/+(?:deployments/[^/]+/+)?)?(?:v1/+|v2/+(?=rerank))?"
    r"(?P<route>[a-z]+(?:/completions)?)/*(?:\?.*)?"
)
_LONGEST_SPELLING = 2048


def canonical_endpoint(url: str) -> str | None:
    """The member of ENDPOINTS that `url` names, if any."""
    if url in ENDPOINTS:
        return url
    match = len(url) <= _LONGEST_SPELLING and _SPELLING.fullmatch(url.strip().lower())
    if match and (endpoint := f"/v1/{match['route']}") in ENDPOINTS:
        return endpoint
    return None


def endpoint_implied_by(body: Mapping[str, Any]) -> str | None:
    """The route that a body is evidently for. `input` alone fits three, so it implies none."""
    for field, endpoint in (
        ("messages", "/v1/chat/completions"),
        ("prompt", "/v1/completions"),
        ("query", "/v1/rerank"),
        ("text_1", "/v1/score"),
        ("queries", "/v1/score"),
    ):
        if field in body:
            return endpoint
    return None


def engine_path(endpoint: str, body: Mapping[str, Any]) -> str:
    """Where vLLM serves a request of a batch for `endpoint`."""
    if endpoint == "/v1/classify":
        return "/classify"
    # The openai-batch client files its rerank requests under score.
    if endpoint == "/v1/score" and "query" in body:
        return "/v1/rerank"
    return endpoint
