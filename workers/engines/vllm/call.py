"""One request at one backend. Its answer is one reply to the request as it was written."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from app.backends.engines import Engine
from app.infra.jsonlines import dump_line
from app.ledger.outcomes import Answer
from workers.engines.vllm import shaping
from workers.engines.vllm.client import REQUEST_ID, Client, new_request_id
from workers.engines.vllm.failures import Failure, check_answer, check_whole
from workers.engines.vllm.shaping import CHAT, RESPONSES, Body
from workers.governor.work import Work


class Call:
    """To close it, cancel `run`. The next `run` starts anew."""

    def __init__(self, client: Client, path: str, body: Body, context: int | None = None) -> None:
        self.client, self.path, self.body = client, path, shaping.outgoing(body)
        self.headers: Mapping[str, str] = {}
        """A flex caller's `X-Request-Id` and `traceparent`, to be passed on."""
        size = shaping.measure(path, self.body)
        self.longest_prompt = max(size.prompts)
        prompt_tokens = sum(min(tokens, context or tokens) for tokens in size.prompts)
        self.work = Work(prompt_tokens, size.max_tokens, size.sequences)
        self.request_id = ""
        """That of the latest attempt."""

    async def count_prompt(self) -> None:
        """Replace the estimate of `longest_prompt` with vLLM's own count, where it has one."""
        if request := shaping.tokenizer_request(self.path, self.body):
            # The request itself will meet the same trouble, and it is dealt with there.
            with suppress(Failure):
                self.longest_prompt = await self.client.count_tokens(request)

    async def run(self, priority: int | None) -> Answer:
        given, in_use = self.headers.get(REQUEST_ID), self.client.open_request_ids
        # vLLM adds at most 30 random bits to an id, and its engine dies of a duplicate.
        if given and (self.request_id or given in in_use):
            given = f"{given}-{new_request_id()}"
        request_id = self.request_id = given or new_request_id()
        in_use.add(request_id)
        try:
            return await self._send(priority, {**self.headers, REQUEST_ID: request_id})
        finally:
            in_use.remove(request_id)

    async def _send(self, priority: int | None, headers: Mapping[str, str]) -> Answer:
        return await self.client.answer(self.path, self.body, priority, headers)


def call_for(client: Client, engine: Engine, path: str, body: Body, context: int | None) -> Call:
    if engine.aborts_only_streams and shaping.may_stream(path, shaping.outgoing(body)):
        return JoinedCall(client, path, body, context)
    call = Call(client, path, body, context)
    call.work.closable = not engine.aborts_only_streams
    return call


class JoinedCall(Call):
    """It is streamed only so that closing it stops the engine, as llama.cpp needs.

    Its chunks are joined into the reply that it would have had, which takes `shaping.may_stream`.
    """

    async def _send(self, priority: int | None, headers: Mapping[str, str]) -> Answer:
        reply: Body = {}
        choice: Body = {}
        texts: dict[str, list[str]] = {}

        def on_event(event: Body) -> None:
            reply.update(event)
            for chunk in event.get("choices") or ():
                choice.update(chunk)
                for name, text in (chunk.get("delta") or {"text": chunk.get("text")}).items():
                    if name != "role" and text:
                        texts.setdefault(name, []).append(text)

        await self.client.stream(self.path, self.body, priority, headers, on_event)
        joined = {name: "".join(pieces) for name, pieces in texts.items()}
        if self.path == CHAT:
            reply["object"] = "chat.completion"
            choice["message"] = {"role": "assistant", "content": ""} | joined
            del choice["delta"]
        else:
            choice["text"] = joined.get("text", "")
        return Answer(200, check_whole(self.path, reply | {"choices": [choice]}), self.request_id)


class Listener(Protocol):
    include_usage: bool

    def restart(self) -> None:
        """The answer begins, for the first time or anew."""

    def add(self, events: bytes) -> None: ...


class StreamedCall(Call):
    """Its caller wants a stream, and must never be sent a token twice.

    With `live`, events are passed on as they come. Otherwise they wait for the last one, since
    without the plugin the stream may be closed for chat, which takes back all of its tokens.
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

    async def _send(self, priority: int | None, headers: Mapping[str, str]) -> Answer:
        self._listener.restart()
        held: list[bytes] = []
        summary: Body = {}

        def on_event(event: Body) -> None:
            if shaping.ends_response(event):
                summary.update(check_whole(RESPONSES, check_answer(event.get("response"))))
            elif event.get("usage"):
                summary["usage"] = event["usage"]
                if not (event.get("choices") or self._listener.include_usage):
                    return
            # The end is always held, so that a stream that breaks there does not look whole.
            is_held = held or not self._live or shaping.ends_answer(event)
            (held.append if is_held else self._listener.add)(_encode_event(event))

        await self.client.stream(self.path, self.body, priority, headers, on_event)
        self.rest = b"".join(held) + (b"" if self.path == RESPONSES else b"data: [DONE]\n\n")
        return Answer(200, {"usage": summary.get("usage")}, self.request_id, size=len(self.rest))


def _encode_event(event: Body) -> bytes:
    """The Responses API names each event on a line before it."""
    name = event.get("type")
    named = f"event: {name}\n".encode() if isinstance(name, str) and name.isprintable() else b""
    return named + b"data: " + dump_line(event) + b"\n"
