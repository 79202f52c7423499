"""The files that are measured."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from app.infra.jsonlines import dump_line

MODEL = "test-model"
MARKUP = "<meta>"
Body = dict[str, Any]

# So many vectors of this size are a reply of a little over 1 MB.
_VECTORS, _DIMENSIONS = 13, 4096


@dataclass(frozen=True, slots=True)
class Input:
    lines: int
    body: Callable[[int], Body]
    endpoint: Literal["/v1/chat/completions", "/v1/embeddings"] = "/v1/chat/completions"

    def bodies(self) -> Iterator[Body]:
        return map(self.body, range(self.lines))

    def write(self, folder: Path) -> Path:
        path = folder / "input.jsonl"
        with path.open("wb") as file:
            for number, body in enumerate(self.bodies()):
                row = {"custom_id": f"row-{number:09}", "url": self.endpoint, "body": body}
                file.write(dump_line(row))
        return path


def chats(lines: int, max_tokens: int) -> Input:
    """Lines of about 370 bytes, each with a prompt of its own."""

    def body(number: int) -> Body:
        return _chat(f"Note {number:09}: {'the tide turned at dusk; ' * 8}sum it up.", max_tokens)

    return Input(lines, body)


def refused(lines: int) -> Input:
    """Lines that a web firewall would take for an attack."""
    return Input(lines, lambda number: _chat(f"What does {MARKUP} do? ({number})", 4))


def pictures(megabytes: int) -> Input:
    """Each request is 1 MB."""
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 1024**2}}
    return Input(megabytes, lambda n: _chat([{"type": "text", "text": f"No. {n}"}, picture], 4))


def vectors(megabytes: int) -> Input:
    """Each answer is 1 MB."""
    body = {"model": MODEL, "input": ["tide"] * _VECTORS, "dimensions": _DIMENSIONS}
    return Input(megabytes, lambda _: body, "/v1/embeddings")


def _chat(content: object, max_tokens: int) -> Body:
    messages = [{"role": "user", "content": content}]
    return {"model": MODEL, "messages": messages, "max_tokens": max_tokens}
