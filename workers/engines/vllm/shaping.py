"""What a request's body says about its size, and about the ways in which it may be sent.

Bodies have not been validated. One that makes no sense here is sent as it is, for vLLM to judge.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from app.infra.jsonlines import dump_line

Body = dict[str, Any]

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"

_BYTES_PER_TOKEN = 4
# Common vision models take between 256 and about 1,500 tokens for an ordinary picture.
_MEDIA_TOKENS = 1024
_COMPLETIONS_DEFAULT_MAX_TOKENS = 16
_LARGEST_PRIORITY = 2**63 - 1

_PROMPT_FIELDS = frozenset(
    {"messages", "prompt", "add_generation_prompt", "continue_final_message", "add_special_tokens"}
)
# With only these, the reply is one plain text.
_STREAMABLE_FIELDS = _PROMPT_FIELDS | {
    *("model", "cache_salt", "cache_prompt", "user", "metadata", "store", "seed"),
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "allowed_token_ids", "bad_words"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("max_tokens", "max_completion_tokens", "min_tokens", "ignore_eos"),
    *("stop", "stop_token_ids", "include_stop_str_in_output"),
    *("response_format", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
}
_TOKENIZER_FIELDS = _PROMPT_FIELDS | {"model", "tools", "chat_template", "chat_template_kwargs"}
# With these, what /tokenize counts is not the prompt.
_UNCOUNTABLE_FIELDS = frozenset({"truncate_prompt_tokens", "prompt_embeds", "documents"})
# These decide what vLLM finds in its prefix cache, in the order in which they come to matter.
_PREFIX_FIELDS = ("model", "cache_salt", "tools", "instructions", "messages", "prompt", "input")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_KEYS = frozenset(
    {"image_url", "video_url", "audio_url", "input_audio", "file_data", "file_url"}
    | {"image_embeds", "audio_embeds", "video_embeds", "prompt_embeds"}
)
_PAIRED_FIELDS = (
    ("query", "documents"),
    ("queries", "documents"),
    ("queries", "items"),
    ("text_1", "text_2"),
    ("data_1", "data_2"),
)


@dataclass(frozen=True, slots=True)
class Size:
    prompts: list[int]
    """The estimated tokens of each."""
    sequences: int
    max_tokens: int | None


def outgoing(body: Body) -> Body:
    """The body without the fields that are ours to set."""
    ours = ("priority", "request_id", "stream", "stream_options", "stream_interval", "background")
    return {name: value for name, value in body.items() if name not in ours}


def priority_for(path: str, body: Body, class_priority: int) -> int:
    """A line may ask for less urgency than its class has, and never for more."""
    tools = body.get("tools")
    if path == RESPONSES and isinstance(tools, list) and not all(map(_is_function, tools)):
        # vLLM runs the turns after a built-in tool call one step more urgently.
        class_priority += 1
    try:
        asked = int(body.get("priority", class_priority))
    except (TypeError, ValueError, OverflowError):
        return class_priority
    return min(max(asked, class_priority), _LARGEST_PRIORITY)


def measure(path: str, body: Body) -> Size:
    if path in (CHAT, RESPONSES):
        parts = [body.get(name) for name in ("messages", "input", "instructions", "tools")]
        prompts = [_estimate(parts)]
    elif path == COMPLETIONS:
        prompts = _each(body.get("prompt"))
    else:
        prompts = _pooled(body)
        return Size(prompts, len(prompts), 0)
    limit = _positive(body.get("max_completion_tokens", body.get("max_tokens")))
    limit = limit or _positive(body.get("max_output_tokens"))
    if path == COMPLETIONS:
        limit = limit or _COMPLETIONS_DEFAULT_MAX_TOKENS
    choices = max(_positive(body.get("n")) or 1, _positive(body.get("best_of")) or 1)
    return Size(prompts, len(prompts) * choices, limit)


def prompt_bytes(body: Body) -> bytes:
    return dump_line([body.get(name) for name in _PREFIX_FIELDS])


def shared_tokens(prompt: bytes, before: bytes, prompt_tokens: int) -> int:
    """Estimate how much of one `prompt_bytes` is cached once the other has run."""
    low, high = 0, min(len(prompt), len(before))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if prompt.startswith(before[:middle]) else (low, middle - 1)
    # A picture has far fewer tokens than bytes, so both the shared part and the rest are checked.
    rest = (len(prompt) - low) // _BYTES_PER_TOKEN
    return max(0, min(low // _BYTES_PER_TOKEN, prompt_tokens - rest, prompt_tokens - 1))


def ends_response(event: Body) -> bool:
    """A stream of the Responses API ends with one of these events, and has no `[DONE]`."""
    return event.get("type") in ("response.completed", "response.incomplete")


def ends_answer(event: Body) -> bool:
    """Whether this is the event of a stream that says why the answer has ended."""
    choices = event.get("choices") or ()
    return ends_response(event) or any(choice.get("finish_reason") for choice in choices)


def tokenizer_request(path: str, body: Body) -> Body | None:
    """None unless there is one prompt, and it is all text: /tokenize would process media too."""
    if not _is_one_text(path, body) or _UNCOUNTABLE_FIELDS & _telling_fields(body):
        return None
    return {name: body[name] for name in _TOKENIZER_FIELDS.intersection(body)}


def may_stream(path: str, body: Body) -> bool:
    """Whether the reply is one text, which its chunks add up to exactly."""
    if path == COMPLETIONS and not _is_one_prompt(body.get("prompt")):
        return False
    return path in (CHAT, COMPLETIONS) and _telling_fields(body) <= _STREAMABLE_FIELDS


def _telling_fields(body: Body) -> set[str]:
    """Leaves out those that only spell out a default, as many clients do."""
    return {
        name
        for name, value in body.items()
        if not (
            value is None
            or (name == "n" and value == 1)
            # To /v1/completions, `logprobs: 0` is a request for logprobs.
            or (name in ("logprobs", "echo") and value is False and "messages" in body)
            or (name == "echo" and value is False)
            or (name == "response_format" and value == {"type": "text"})
        )
    }


def _is_one_text(path: str, body: Body) -> bool:
    if path == COMPLETIONS:
        return _is_one_prompt(body.get("prompt"))
    messages = body.get("messages")
    return path == CHAT and isinstance(messages, list) and all(map(_is_text_message, messages))


def _is_text_message(message: Any) -> bool:
    if not isinstance(message, dict):
        return False
    content = message.get("content")
    if not isinstance(content, list):
        return isinstance(content, str | None)
    return all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content)


def _is_one_prompt(prompt: Any) -> bool:
    return isinstance(prompt, str) or _is_ids(prompt)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


def _is_function(tool: Any) -> bool:
    return isinstance(tool, dict) and tool.get("type") == "function"


def _positive(value: Any) -> int | None:
    return value if type(value) is int and 0 < value < 2**31 else None


def _pooled(body: Body) -> list[int]:
    for first, second in _PAIRED_FIELDS:
        if first in body and second in body:
            query = max(_each(body[first]))
            return [query + document for document in _each(body[second])]
    return _each(body["input"]) if "input" in body else [_estimate(body.get("messages"))]


def _each(value: Any) -> list[int]:
    many = isinstance(value, list) and value and not _is_ids(value)
    return [len(v) if _is_ids(v) else _estimate(v) for v in (value if many else [value])]


def _estimate(value: Any) -> int:
    return max(1, round(sum(_token_costs(value))))


def _token_costs(value: Any) -> Iterator[float]:
    pending = [value]
    while pending:
        node = pending.pop()
        if isinstance(node, str):
            yield len(node.encode(errors="replace")) / _BYTES_PER_TOKEN
        elif isinstance(node, list):
            pending += node
        elif isinstance(node, dict) and any(node.get(key) for key in _MEDIA_KEYS):
            yield _MEDIA_TOKENS
        elif isinstance(node, dict):
            yield len(node)
            pending += node.values()
