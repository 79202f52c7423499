"""A request that is streamed only so that closing it stops the engine, as llama.cpp needs.

Its chunks are joined into the reply that it would have had. It cannot be resumed.
"""

from collections.abc import Callable

from app.ledger.outcomes import Answer
from workers.engines.vllm import shaping
from workers.engines.vllm.call import Call
from workers.engines.vllm.client import Body, Client, new_request_id
from workers.engines.vllm.failures import Failure, Kind
from workers.engines.vllm.probe import Traits


class JoinedCall(Call):
    """Use it only for a request of which `shaping.may_stream` is true."""

    def __init__(self, client: Client, traits: Traits, path: str, body: Body) -> None:
        super().__init__(client, traits, path, body)
        self.work.streams = True
        self._tokens = 0

    def discard(self) -> None:
        self.wasted_tokens, self._tokens = self.wasted_tokens + self._tokens, 0

    async def run(
        self, priority: int | None, on_tokens: Callable[[int], None], group: int = 1
    ) -> Answer:
        self.discard()
        self.request_id = new_request_id()
        reply: Body = {}
        choice: Body = {}
        texts: dict[str, list[str]] = {}

        def on_event(event: Body) -> None:
            reply.update(event)
            for chunk in event.get("choices") or ():
                choice.update(chunk)
                said = chunk.get("delta") or {"text": chunk.get("text")}
                pieces = {name: text for name, text in said.items() if name != "role" and text}
                for name, text in pieces.items():
                    texts.setdefault(name, []).append(text)
                if pieces:
                    self._tokens += 1
                    on_tokens(1)

        body = self._body | {"stream_options": {"include_usage": True}}
        await self._client.stream(self._path, body, priority, self.request_id, on_event)
        if not choice.get("finish_reason"):
            raise Failure(Kind.FAULT, "The backend's stream ended before the answer did.")
        joined, self._tokens = {name: "".join(pieces) for name, pieces in texts.items()}, 0
        if self._path == shaping.CHAT:
            reply["object"] = "chat.completion"
            choice["message"] = {"role": "assistant", "content": ""} | joined
            del choice["delta"]
        else:
            choice["text"] = joined.get("text", "")
        return Answer(200, reply | {"choices": [choice]}, self.request_id)
