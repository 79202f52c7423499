"""The routes that a batch can run, and the ways people spell them."""

import re
from collections.abc import Mapping
from typing import Any

from app.http.errors import InvalidRequest

PROMPT_FIELDS = {
    "/v1/chat/completions": ("messages",),
    "/v1/completions": ("prompt", "prompt_embeds"),
    "/v1/embeddings": ("input", "messages"),
    "/v1/responses": ("input", "previous_input_messages"),
    "/v1/score": ("text_1", "queries", "data_1", "query"),
    "/v1/rerank": ("query",),
    "/v1/classify": ("input", "messages"),
}
"""A body needs one of its route's fields."""
ENDPOINTS = tuple(PROMPT_FIELDS)
# `input` alone fits three routes, so it implies none.
IMPLIED_BY = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "query": "/v1/rerank",
    "text_1": "/v1/score",
    "queries": "/v1/score",
}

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


def require_endpoint(url: str | None) -> str | None:
    """For the `endpoint` of a call, which may be left out."""
    if url and not canonical_endpoint(url):
        message = f"A batch cannot run {url!r}. The endpoints are {', '.join(ENDPOINTS)}."
        raise InvalidRequest(message, param="endpoint")
    return url and canonical_endpoint(url)


def engine_path(endpoint: str, body: Mapping[str, Any]) -> str:
    """Where vLLM serves a request of a batch for `endpoint`."""
    if endpoint == "/v1/classify":
        return "/classify"
    # The openai-batch client files its rerank requests under score.
    if endpoint == "/v1/score" and "query" in body:
        return "/v1/rerank"
    return endpoint
