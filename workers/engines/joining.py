"""A request that is streamed only so that closing it stops the engine, as llama.cpp needs.

Its chunks are joined into the reply that it would have had.
"""

from app.backends.engines import Engine
from app.ledger.outcomes import Answer
from workers.engines.vllm import shaping
from workers.engines.vllm.call import Call
from workers.engines.vllm.client import Body, Client, new_request_id
from workers.engines.vllm.failures import Failure, Kind


def call_for(client: Client, engine: Engine, path: str, body: Body, context: int | None) -> Call:
    if engine.aborts_only_streams and shaping.may_stream(path, shaping.outgoing(body)):
        return JoinedCall(client, path, body, context)
    call = Call(client, path, body, context)
    call.work.closable = not engine.aborts_only_streams
    return call


class JoinedCall(Call):
    """Use it only for a request of which `shaping.may_stream` is true."""

    async def run(self, priority: int | None) -> Answer:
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

        body = self.body | {"stream_options": {"include_usage": True}}
        await self._client.stream(self.path, body, priority, self.request_id, on_event)
        if not choice.get("finish_reason"):
            raise Failure(Kind.FAULT, "The backend's stream ended before the answer did.")
        joined = {name: "".join(pieces) for name, pieces in texts.items()}
        if self.path == shaping.CHAT:
            reply["object"] = "chat.completion"
            choice["message"] = {"role": "assistant", "content": ""} | joined
            del choice["delta"]
        else:
            choice["text"] = joined.get("text", "")
        return Answer(200, reply | {"choices": [choice]}, self.request_id)
