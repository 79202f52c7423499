"""A request whose caller wants a stream, and must never be sent a token twice."""

from collections.abc import Callable, Iterator
from typing import Protocol

from app.infra.jsonlines import dump_line
from app.ledger.outcomes import Answer
from workers.engines.vllm.call import Call
from workers.engines.vllm.client import Body, Client, new_request_id
from workers.engines.vllm.failures import Failure, Kind, check_answer, check_whole
from workers.engines.vllm.probe import Traits
from workers.engines.vllm.shaping import CHAT, RESPONSES, ends_response

_DONE = b"data: [DONE]\n\n"


class Listener(Protocol):
    include_usage: bool

    def restart(self) -> None:
        """The answer begins, for the first time or anew."""

    def add(self, events: bytes) -> None: ...


class StreamedCall(Call):
    """With `live`, events are passed on as they come. Otherwise they wait for the last one.

    Only an engine with the plugin holds a request without closing it. Elsewhere each pause closes
    the stream, and takes back some of its tokens or all of them.
    """

    def __init__(
        self, client: Client, traits: Traits, path: str, body: Body, listener: Listener, live: bool
    ) -> None:
        super().__init__(client, traits, path, body)
        self._listener, self._live = listener, live
        self.rest = b""
        """Once it is answered, the events that the listener has not been given."""

    async def run(
        self, priority: int | None, on_tokens: Callable[[int], None], group: int = 1
    ) -> Answer:
        self._listener.restart()
        if not self.work.streams:
            return await self._relay(priority)
        # Plain text takes the usual way, on which a pause keeps its tokens.
        answer = await super().run(priority, on_tokens, group)
        chunks = _chunks_of(self._path, answer.body, self._listener.include_usage)
        self.rest = b"".join(map(_event, chunks)) + _DONE
        return answer

    async def _relay(self, priority: int | None) -> Answer:
        self.discard()
        self.request_id = new_request_id()
        held: list[bytes] = []
        summary: Body = {}

        def on_event(event: Body) -> None:
            if ends_response(event):
                summary.update(check_whole(RESPONSES, check_answer(event.get("response"))))
            elif event.get("usage"):
                summary["usage"] = event["usage"]
                if not (event.get("choices") or self._listener.include_usage):
                    return
            if any(choice.get("finish_reason") for choice in event.get("choices") or ()):
                summary["status"] = "completed"
            # The end is always held, so that a stream that breaks there does not look whole.
            (self._listener.add if self._live and "status" not in summary else held.append)(
                _event(event)
            )

        responds = self._path == RESPONSES
        # We count the tokens, whether or not the caller does.
        body = self._body if responds else self._body | {"stream_options": {"include_usage": True}}
        await self._client.stream(self._path, body, priority, self.request_id, on_event)
        if "status" not in summary:
            raise Failure(Kind.FAULT, "The backend's stream ended before the answer did.")
        self.rest = b"".join(held) + (b"" if responds else _DONE)
        return Answer(200, {"usage": summary.get("usage")}, self.request_id, size=len(self.rest))


def _event(event: Body) -> bytes:
    """The Responses API names each event on a line before it."""
    name = event.get("type")
    named = f"event: {name}\n".encode() if isinstance(name, str) and name.isprintable() else b""
    return named + b"data: " + dump_line(event) + b"\n"


def _chunks_of(path: str, reply: Body, include_usage: bool) -> Iterator[Body]:
    """The stream that adds up to a reply of one plain text."""
    [choice] = reply["choices"]
    head = {name: reply.get(name) for name in ("id", "object", "created", "model")}
    ending = {name: choice.get(name) for name in ("finish_reason", "stop_reason")}
    parts: list[Body] = [{"text": choice.get("text")} | ending]
    if path == CHAT:
        head["object"], message = "chat.completion.chunk", choice["message"]
        opening = {"delta": {"role": message["role"], "content": ""}, "finish_reason": None}
        parts = [opening, {"delta": {"content": message["content"]}} | ending]
    for part in parts:
        yield head | {"choices": [{"index": 0, "logprobs": None} | part]}
    if include_usage:
        yield head | {"choices": [], "usage": reply["usage"]}
