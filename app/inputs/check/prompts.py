"""The sequences that a request makes, reduced to text that is safe to send to `/tokenize`.

Bodies are not validated, so any field may have any type.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from slackwater._shared.requests.fields import TOKEN_LIMITS

Body = dict[str, Any]

_MESSAGE_FIELDS = ("role", "name", "tool_calls", "tool_call_id")
_TEMPLATE_FIELDS = (
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template_kwargs",
)
_PAIRS = (
    ("query", "documents"),
    ("queries", "documents"),
    ("queries", "items"),
    ("text_1", "text_2"),
    ("data_1", "data_2"),
)
_COMPLETIONS_DEFAULT_MAX_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Prompt:
    fields: Body
    """A `/tokenize` request without its model."""
    is_whole: bool = True
    """False if the engine will see more, such as an image, or put the text together otherwise."""


def prompts_of(endpoint: str, body: Body) -> Iterator[Prompt | int]:
    """One for each sequence. A prompt that is already token ids comes as their number."""
    if endpoint == "/v1/responses":
        system = (
            [{"role": "system", "content": body["instructions"]}] if "instructions" in body else []
        )
        items = [
            {"role": "user", "content": item} if isinstance(item, str) else item
            for item in _listed(body.get("input"))
        ]
        chat = _chat(system + items, {})
        yield Prompt(chat.fields, chat.is_whole and "tools" not in body)
    elif "messages" in body:
        yield _chat(_listed(body["messages"]), body)
    elif endpoint in ("/v1/score", "/v1/rerank"):
        yield from _pairs(body)
    else:
        inputs = _listed(body.get("prompt", body.get("input")))
        for each in [inputs] if inputs and isinstance(inputs[0], int) else inputs:
            yield len(each) if isinstance(each, list) else Prompt({"prompt": str(each)})


def max_output_of(endpoint: str, body: Body) -> int | None:
    """The most tokens that one prompt of the request can generate. None if it sets no limit."""
    if endpoint not in TOKEN_LIMITS:
        return 0
    default = _COMPLETIONS_DEFAULT_MAX_TOKENS if endpoint == "/v1/completions" else None
    # vLLM prefers `max_completion_tokens`, which is listed last.
    limit = next((body[name] for name in TOKEN_LIMITS[endpoint][::-1] if name in body), default)
    choices = body.get("n", 1)
    is_sane = all(type(number) is int and 0 < number < 2**31 for number in (limit, choices))
    return limit * choices if is_sane else None


def _chat(messages: list[Any], body: Body) -> Prompt:
    """Media are left out, since the engine would fetch and decode them just to count."""
    kept, is_whole = [], True
    for message in messages:
        if not isinstance(message, dict) or "role" not in message:
            is_whole = False
            continue
        content = message.get("content")
        if not isinstance(content, str | None):
            texts = [p.get("text") if isinstance(p, dict) else p for p in _listed(content)]
            is_whole &= all(isinstance(text, str) for text in texts)
            content = [{"type": "text", "text": text} for text in texts if isinstance(text, str)]
        kept.append(_picked(message, _MESSAGE_FIELDS) | {"content": content})
    return Prompt(_picked(body, _TEMPLATE_FIELDS) | {"messages": kept}, is_whole)


def _pairs(body: Body) -> Iterator[Prompt]:
    for left, right in _PAIRS:
        if left in body and right in body:
            for pair in zip(cycle(_listed(body[left])), _listed(body[right]), strict=False):
                text = " ".join(each for each in pair if isinstance(each, str))
                yield Prompt({"prompt": text}, is_whole=False)
            return


def _picked(fields: Body, names: tuple[str, ...]) -> Body:
    return {name: fields[name] for name in names if name in fields}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
