"""Holds one request body to the contract, before it reaches an engine under the service's key.

What is forbidden raises `InvalidRequest`, which is a 400 for that request alone and never retried.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from app.contract.document import Limits, RequestRules
from app.http.errors import InvalidRequest
from slackwater._shared.requests.fields import SKIP_FIELD, TOKEN_LIMITS
from slackwater_vllm.settings import SALT_PREFIX

Body = dict[str, Any]

# Each reaches past its own request: it runs code or loads tensors in the server, connects the
# engine to a peer, changes how media are fetched, or uses the server's store of responses.
ENGINE_FIELDS = frozenset(
    {
        "background",
        "chat_template",
        "ec_transfer_params",
        "kv_transfer_params",
        "logits_processors",
        "media_io_kwargs",
        "mm_payload",
        "mm_processor_kwargs",
        "previous_response_id",
        "prompt_embeds",
        "vllm_xargs",
    }
)
_TENSOR_PARTS = frozenset({"audio_embeds", "image_embeds", "prompt_embeds", "video_embeds"})
ALLOWABLE_FIELDS = ENGINE_FIELDS | _TENSOR_PARTS

_MEDIA_KEYS = frozenset({"audio_url", "file_url", "image_url", "video_url"})
# These hold the user's own schemas and values, where a key named `image_url` fetches nothing.
_INERT_FIELDS = frozenset(
    {"functions", "guided_json", "metadata", "response_format", "structured_outputs", "text"}
    | {"tools"}
)
# Narrower than the URL grammar on purpose. Parsers disagree about the host where there is a
# backslash, a user name or an escape, and the engine's parser is the one that counts.
_PLAIN_URL = re.compile(r"https?://([a-z0-9._-]+)(?::\d{1,5})?(?:[/?#]|\Z)", re.I | re.ASCII)

_OUTPUT_FIELDS = {**TOKEN_LIMITS, "/v1/messages": ("max_tokens",)}
_COMPLETIONS_DEFAULT_MAX_TOKENS = 16


def guard_body(rules: RequestRules, cache_owner: str, body: Body) -> Body:
    """Refuse forbidden media URLs and engine fields, and add the owner's salt. Changes nothing."""
    if SKIP_FIELD in body:
        raise InvalidRequest(str(body[SKIP_FIELD]), code="skipped", param=SKIP_FIELD)
    for field in ENGINE_FIELDS.intersection(body):
        if body[field]:
            _check_field(rules, field, field)
    template_arguments = body.get("chat_template_kwargs")
    if isinstance(template_arguments, dict) and "chat_template" in template_arguments:
        _check_field(rules, "chat_template", "chat_template_kwargs")
    for field, key, value in _special_parts(body):
        if key in _TENSOR_PARTS:
            _check_field(rules, key, field)
        elif isinstance(url := value.get("url") if isinstance(value, dict) else value, str):
            _check_media_url(rules, url, field)
    if str(body.get("cache_salt")).startswith(SALT_PREFIX):
        message = f"A cache_salt that starts with '{SALT_PREFIX}' is reserved for the service."
        raise InvalidRequest(message, code="field_not_allowed", param="cache_salt")
    if rules.cache_salt == "shared":
        return body
    # A salt of the user's own still divides their cache, but can never equal another tenant's.
    salted = ascii((cache_owner, body.get("cache_salt"))).encode()
    return {**body, "cache_salt": hashlib.sha256(salted).hexdigest()}


def refuses_salt(status: int | None, reply: str) -> bool:
    """A server that refuses the field has no cache that a salt could divide, so it can go."""
    return status in (400, 422) and "cache_salt" in reply


def without_salt(body: Body) -> Body:
    return {name: value for name, value in body.items() if name != "cache_salt"}


def limit_output(limits: Limits, endpoint: str, body: Body) -> Body:
    """Refuse a `max_tokens` above the class's, and set one where it is missing. Changes nothing."""
    fields = _OUTPUT_FIELDS.get(endpoint, ())
    given = [field for field in fields if body.get(field) is not None]
    largest = limits.max_tokens
    for field in given:
        # vLLM reads "500" as a number too, so anything that is not plainly one is refused.
        if largest and not (isinstance(body[field], int | float) and body[field] <= largest):
            raise InvalidRequest(
                f"`{field}` must be a number of at most {largest} in this queue class.",
                code="max_tokens_exceeded",
                param=field,
            )
    default = limits.default_max_tokens or largest
    if given or not fields or default is None:
        return body
    if endpoint == "/v1/completions" and limits.default_max_tokens is None:
        default = min(default, _COMPLETIONS_DEFAULT_MAX_TOKENS)
    return {**body, fields[0]: default}


def check_prompt(limits: Limits, prompt_tokens: int) -> None:
    if limits.prompt_tokens is not None and prompt_tokens > limits.prompt_tokens:
        raise InvalidRequest(
            f"The prompt has about {prompt_tokens} tokens, and this queue class allows "
            f"{limits.prompt_tokens}.",
            code="prompt_tokens_exceeded",
        )


def _special_parts(body: Body) -> Iterator[tuple[str, str, Any]]:
    """Media and tensors at any depth, since each route nests content parts in its own way."""
    for field, top in body.items():
        pending = [] if field in _INERT_FIELDS else [top]
        while pending:
            node = pending.pop()
            if isinstance(node, list):
                pending.extend(item for item in node if isinstance(item, dict | list))
            elif isinstance(node, dict):
                if node.get("type") == "prompt_embeds":
                    yield field, "prompt_embeds", node
                if isinstance(source := node.get("source"), dict) and source.get("type") == "url":
                    yield field, "source", source  # An image on /v1/messages.
                for key, value in node.items():
                    if value is not None and (key in _MEDIA_KEYS or key in _TENSOR_PARTS):
                        yield field, key, value
                    if isinstance(value, dict | list):
                        pending.append(value)


def _check_field(rules: RequestRules, name: str, param: str) -> None:
    if name not in rules.engine_fields:
        raise InvalidRequest(
            f"`{name}` controls the engine, and the contract does not allow it. "
            "An operator can list it under `requests.engine_fields`.",
            code="field_not_allowed",
            param=param,
        )


def _check_media_url(rules: RequestRules, url: str, param: str) -> None:
    if url[:5].lower() == "data:":
        return
    match = _PLAIN_URL.match(url)
    if match is None:
        cause = "A media URL must be a data: URL, or http(s) with a plain host name."
    elif any(_covers(pattern, match[1].lower()) for pattern in rules.media_hosts):
        return
    else:
        cause = (
            f"The contract does not allow media from {match[1][:255]}. Send the content as a "
            "data: URL, or have an operator list the host under `requests.media_hosts`."
        )
    raise InvalidRequest(cause, code="media_url_not_allowed", param=param)


def _covers(pattern: str, host: str) -> bool:
    return host.endswith(pattern[1:]) if pattern.startswith("*") else host == pattern
