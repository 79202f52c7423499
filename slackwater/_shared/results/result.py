"""The outcome of one request, read from a line of OpenAI's result format."""

import base64
import json
import struct
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from slackwater._shared.results.status import Problem

Line: TypeAlias = dict[str, Any]

_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True, slots=True)
class Result:
    """One request's outcome. `pandas.DataFrame(job.results())` makes a column of each field."""

    custom_id: str
    text: str | None = None
    """The answer of a chat, completion or response; of several choices, the first."""
    embedding: list[float] | None = field(default=None, repr=False)
    """The vector; of several inputs, the first's. `embeddings` has them all."""
    finish_reason: str | None = None
    """`length` means that the answer, or any of several choices, was cut short."""
    error: Problem | None = None
    """Why the request failed; `None` when it succeeded. An invalid answer keeps its `text`."""
    body: dict[str, Any] | None = field(default=None, repr=False)
    """The backend's whole reply; `None` when there was none."""
    embeddings: list[list[float]] | None = field(default=None, repr=False)
    """The vector of each input, in order."""
    parsed: Any = None
    """The answer as an instance of the class that was given as `response_format`."""
    choices: list[str | None] | None = field(default=None, repr=False)
    """The text of each choice. The three fields below are of the first."""
    tool_calls: list[dict[str, Any]] | None = field(default=None, repr=False)
    logprobs: Any = field(default=None, repr=False)
    reasoning: str | None = field(default=None, repr=False)
    usage: dict[str, Any] | None = field(default=None, repr=False)
    reused: bool = field(default=False, repr=False)
    """Whether the answer was taken from an earlier batch."""
    lacks: str | None = field(default=None, repr=False)
    """What the request asked for and the engine left out, such as `2 of 3 choices`."""
    prompt: str | None = None
    """The request's last message from the user, or its prompt or input. An image is `[image]`."""


def parse_result(line: Mapping[str, Any]) -> Result:
    response, ours, error = (
        line.get("response") or {},
        line.get("slackwater") or {},
        line.get("error"),
    )
    body = response.get("body")
    if is_answered(line):
        result = parse_reply(line["custom_id"], body or {}, ours)
        return replace(result, error=Problem(error["code"], error["message"])) if error else result
    error = error or (body or {}).get("error") or {}
    problem = Problem(
        code=f"http_{response['status_code']}" if response else error["code"],
        message=error.get("message", ""),
    )
    return Result(line["custom_id"], error=problem, body=body, prompt=ours.get("prompt"))


def parse_reply(custom_id: str, reply: dict[str, Any], ours: Mapping[str, Any]) -> Result:
    vectors = _embeddings(reply, ours)
    return Result(
        custom_id,
        embedding=vectors[0] if vectors else None,
        embeddings=vectors,
        body=reply,
        usage=reply.get("usage"),
        reused="reused_from" in ours,
        lacks=ours.get("lacks"),
        prompt=ours.get("prompt"),
        **(_of_response(reply) if reply.get("object") == "response" else _of_choices(reply)),
    )


def is_answered(line: Mapping[str, Any]) -> bool:
    """Whether the engine gave an answer, even an invalid one."""
    return bool(line.get("response")) and line["response"]["status_code"] == 200


def succeeded(line: Mapping[str, Any]) -> bool:
    return is_answered(line) and not line.get("error")


def prompt_of(request: Mapping[str, Any]) -> str | None:
    """What a request asks: its last message from the user, or else its prompt, input or query."""
    fields = ("messages", "input", "prompt", "query", "text_1", "queries", "data_1")
    asked = next((request[name] for name in fields if name in request), None)
    if isinstance(asked, list):
        turns = [turn for turn in asked if isinstance(turn, dict) and turn.get("role") == "user"]
        asked = turns[-1].get("content") if turns else asked
    if isinstance(asked, list) and all(isinstance(part, dict) for part in asked):
        return "".join(map(_part_text, asked))
    return (
        asked if asked is None or isinstance(asked, str) else json.dumps(asked, ensure_ascii=False)
    )


def _part_text(part: Mapping[str, Any]) -> str:
    kind = str(part.get("type", "message")).removeprefix("input_").removesuffix("_url")
    return str(part.get("text", f"[{kind}]"))


def _of_choices(body: Mapping[str, Any]) -> dict[str, Any]:
    if not (choices := body.get("choices")):
        return {}
    texts = [c["message"].get("content") if "message" in c else c.get("text") for c in choices]
    message, reasons = choices[0].get("message", {}), [c.get("finish_reason") for c in choices]
    return {
        "text": texts[0],
        "choices": texts,
        "finish_reason": "length" if "length" in reasons else reasons[0],
        "tool_calls": message.get("tool_calls") or None,
        "logprobs": choices[0].get("logprobs"),
        # SGLang and llama.cpp use the second name.
        "reasoning": message.get("reasoning") or message.get("reasoning_content"),
    }


def _of_response(body: Mapping[str, Any]) -> dict[str, Any]:
    items = body.get("output") or []
    parts = [part for item in items for part in item.get("content") or ()]

    def joined(kind: str) -> str | None:
        texts = [part["text"] for part in parts if part.get("type") == kind]
        return "".join(texts) if texts else None

    return {
        "text": (text := joined("output_text")),
        "choices": [text],
        "finish_reason": "length" if body.get("status") == "incomplete" else "stop",
        "tool_calls": [item for item in items if item.get("type") == "function_call"] or None,
        "logprobs": [token for part in parts for token in part.get("logprobs") or ()] or None,
        "reasoning": joined("reasoning_text"),
    }


def _embeddings(body: Mapping[str, Any], ours: Mapping[str, Any]) -> list[list[float]] | None:
    vectors = [item["embedding"] for item in body.get("data") or () if "embedding" in item]
    if not (vectors and isinstance(vectors[0], str)):
        return vectors or None
    dtype, order = ours.get("embed_dtype", "float32"), "<>"[ours.get("endianness") == "big"]
    if dtype not in _BYTES:
        message = f"Vectors of {dtype} are not decoded. They are in `Result.body`, as base64."
        warnings.warn(message, stacklevel=2)
        return None
    return [_unpacked(base64.b64decode(vector), dtype, order) for vector in vectors]


def _unpacked(packed: bytes, dtype: str, order: str) -> list[float]:
    count = len(packed) // _BYTES[dtype]
    if dtype == "bfloat16":  # the upper half of a float32
        halves = struct.unpack_from(f"{order}{count}H", packed)
        packed = struct.pack(f"{order}{count}I", *(half << 16 for half in halves))
    return list(struct.unpack_from(f"{order}{count}{'e' if dtype == 'float16' else 'f'}", packed))


def overlay(originals: Iterator[Line], retries: Iterator[Line]) -> Iterator[Line]:
    """A retry keeps its requests' ids and relative order, so one pass over both is enough."""
    retry = next(retries, None)
    for line in originals:
        if retry is None or retry["custom_id"] != line["custom_id"]:
            yield line
            continue
        if succeeded(line) and not succeeded(retry):
            yield line  # a truncated answer is better than none
        else:
            kept = {k: v for k, v in line["slackwater"].items() if k in ("index", "prompt")}
            yield {**retry, "slackwater": retry["slackwater"] | kept}
        retry = next(retries, None)
