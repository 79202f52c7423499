"""The outcome of one request, read from a line of OpenAI's result format."""

import base64
import struct
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from slackwater._status import Problem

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
    """`length` means that the answer was cut short."""
    error: Problem | None = None
    """Why the request failed; `None` when it succeeded."""
    body: dict[str, Any] | None = field(default=None, repr=False)
    """The backend's whole reply; `None` when there was none."""
    embeddings: list[list[float]] | None = field(default=None, repr=False)
    """The vector of each input, in order."""


def parse_result(line: Mapping[str, Any]) -> Result:
    response = line.get("response") or {}
    body = response.get("body")
    if succeeded(line):
        text, finish_reason = _answer(body or {})
        vectors = _embeddings(body or {}, line.get("slackwater") or {})
        first = vectors[0] if vectors else None
        return Result(line["custom_id"], text, first, finish_reason, body=body, embeddings=vectors)
    error = line.get("error") or (body or {}).get("error") or {}
    problem = Problem(
        code=f"http_{response['status_code']}" if response else error["code"],
        message=error.get("message", ""),
    )
    return Result(line["custom_id"], error=problem, body=body)


def succeeded(line: Mapping[str, Any]) -> bool:
    return bool(line.get("response")) and line["response"]["status_code"] == 200


def _answer(body: Mapping[str, Any]) -> tuple[str | None, str | None]:
    if body.get("choices"):
        choice = body["choices"][0]
        text = choice["message"].get("content") if "message" in choice else choice.get("text")
        return text, choice.get("finish_reason")
    if body.get("object") == "response":
        texts = [
            part["text"]
            for item in body.get("output") or []
            if item.get("type") == "message"
            for part in item["content"]
            if part.get("type") == "output_text"
        ]
        finish_reason = "length" if body.get("status") == "incomplete" else "stop"
        return "".join(texts) if texts else None, finish_reason
    return None, None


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
