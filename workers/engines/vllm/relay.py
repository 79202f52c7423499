"""A request whose caller wants a stream, and must never be sent a token twice."""

from typing import Protocol

from app.infra.jsonlines import dump_line
from app.ledger.outcomes import Answer
from workers.engines.vllm.call import Call
from workers.engines.vllm.client import Body, Client, new_request_id
from workers.engines.vllm.failures import Failure, Kind, check_answer, check_whole
from workers.engines.vllm.shaping import RESPONSES, ends_response

_DONE = b"data: [DONE]\n\n"


class Listener(Protocol):
    include_usage: bool

    def restart(self) -> None:
        """The answer begins, for the first time or anew."""

    def add(self, events: bytes) -> None: ...


class StreamedCall(Call):
    """With `live`, events are passed on as they come. Otherwise they wait for the last one.

    Only an engine with the plugin holds a request without closing it. Elsewhere the stream may be
    closed for chat, which takes back all of its tokens.
    """

    def __init__(
        self,
        client: Client,
        path: str,
        body: Body,
        context: int | None,
        listener: Listener,
        live: bool,
    ) -> None:
        super().__init__(client, path, body, context)
        self._listener, self._live = listener, live
        self.rest = b""
        """Once it is answered, the events that the listener has not been given."""

    async def run(self, priority: int | None) -> Answer:
        self._listener.restart()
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

        responds = self.path == RESPONSES
        # We count the tokens, whether or not the caller does.
        body = self.body if responds else self.body | {"stream_options": {"include_usage": True}}
        await self._client.stream(self.path, body, priority, self.request_id, on_event)
        if "status" not in summary:
            raise Failure(Kind.FAULT, "The backend's stream ended before the answer did.")
        self.rest = b"".join(held) + (b"" if responds else _DONE)
        return Answer(200, {"usage": summary.get("usage")}, self.request_id, size=len(self.rest))


def _event(event: Body) -> bytes:
    """The Responses API names each event on a line before it."""
    name = event.get("type")
    named = f"event: {name}\n".encode() if isinstance(name, str) and name.isprintable() else b""
    return named + b"data: " + dump_line(event) + b"\n"
