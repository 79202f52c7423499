"""The routes that generate text: chat, completions and responses."""

from aiohttp import web

from bench.engine.server.generation import Generate, Generation, frame
from bench.engine.server.protocol import (
    Json,
    Message,
    Prompts,
    chat_prompt,
    each_prompt,
    envelope,
    read,
    reply,
)

routes = web.RouteTableDef()

_REASONING_TOKENS = 4


class _Chat(Generate):
    messages: list[Message]
    max_completion_tokens: int | None = None
    add_generation_prompt: bool = True


class _Completion(Generate):
    prompt: Prompts


class _Response(Generate):
    input: str | list[Message]
    instructions: str | None = None
    max_output_tokens: int | None = None


@routes.post("/v1/chat/completions")
async def chat(request: web.Request) -> web.StreamResponse:
    body = await read(request, _Chat)
    prompt = chat_prompt(body.messages)
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    made = Generation(request, body, [prompt], limit)
    thought = _REASONING_TOKENS * made.engine.reasoning
    role = "assistant" if body.add_generation_prompt else body.messages[-1].role

    def text(index: int, start: int, end: int) -> Json:
        pieces = made.answers[index].pieces
        parts = {"reasoning": pieces[start : min(end, thought)]}
        parts["content"] = pieces[max(start, thought) : end]
        return {name: "".join(part) for name, part in parts.items() if part}

    def events(index: int, start: int, end: int) -> list[Json]:
        choice = {"index": index, "delta": text(index, start, end), **made.ending(index, end)}
        choice["token_ids"] = made.ids(made.answers[index].tokens[start:end])
        if start:
            return [{"choices": [choice]}]
        first = {"index": index, "delta": {"role": role, "content": ""}}
        opening = {"choices": [first | made.ending(index, 0)], "prompt_token_ids": made.ids(prompt)}
        return [opening | {"prompt_text": None}, {"choices": [choice]}]

    if body.stream:
        return await made.stream_chunks(
            envelope(made.engine, "chatcmpl", "chat.completion.chunk"), events
        )
    await made.complete()
    unset = ("content", "refusal", "annotations", "audio", "function_call", "reasoning")
    # Only a parser turns an empty answer into null.
    message = {"role": role, **dict.fromkeys(unset), "content": None if thought else ""}
    choices = [
        {
            "index": index,
            "message": message | text(index, 0, len(answer.tokens)),
            **made.ending(index, len(answer.tokens)),
            "token_ids": made.ids(answer.tokens),
            "routed_experts": None,
        }
        for index, answer in enumerate(made.answers)
    ]
    about_prompt = {"prompt_logprobs": None, "prompt_token_ids": made.ids(prompt)}
    head = envelope(made.engine, "chatcmpl", "chat.completion")
    return reply(made.whole(head, choices) | about_prompt | {"prompt_text": None})


@routes.post("/v1/completions")
async def completions(request: web.Request) -> web.StreamResponse:
    body = await read(request, _Completion)
    limit = 16 if body.max_tokens is None else body.max_tokens
    made = Generation(request, body, each_prompt(body.prompt), limit)
    head = envelope(made.engine, "cmpl", "text_completion")

    def choice(index: int, start: int, end: int) -> Json:
        answer = made.answers[index]
        return {
            "index": index,
            "text": "".join(answer.pieces[start:end]),
            "stop_reason": None,
            **made.ending(index, end),
            "prompt_token_ids": None if start else made.ids(made.prompts[index]),
            "token_ids": made.ids(answer.tokens[start:end]),
        }

    if body.stream:
        return await made.stream_chunks(head, lambda *stretch: [{"choices": [choice(*stretch)]}])
    await made.complete()
    unset = {"prompt_logprobs": None, "routed_experts": None}
    choices = [choice(i, 0, len(answer.tokens)) | unset for i, answer in enumerate(made.answers)]
    return reply(made.whole(head, choices))


@routes.post("/v1/responses")
async def responses(request: web.Request) -> web.StreamResponse:
    body = await read(request, _Response)
    said = [Message(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    system = [Message(role="system", content=body.instructions)] if body.instructions else []
    made = Generation(request, body, [chat_prompt(system + said)], body.max_output_tokens)
    answer, head = made.answers[0], envelope(made.engine, "resp", "response")
    head["created_at"] = head.pop("created")
    begun: Json = head | {
        "status": "in_progress",
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "none",
        "tools": [],
        "max_output_tokens": made.limit,
        "presence_penalty": body.presence_penalty,
        "frequency_penalty": body.frequency_penalty or 0.0,
    }
    cut = answer.finish_reason == "length"
    text = {"type": "output_text", "text": "".join(answer.pieces), "annotations": []}
    message = {"type": "message", "role": "assistant", "status": "completed", "content": [text]}
    done = begun | {
        "status": "incomplete" if cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "output": [{"id": f"msg-{head['id']}", **message}],
        "usage": {
            "input_tokens": made.usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": made.usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": made.usage["total_tokens"],
        },
    }
    if not body.stream:
        await made.complete()
        return reply(done)

    def event(kind: str, **fields: object) -> bytes:
        name = f"response.{kind}"
        return b"event: %s\n%s" % (name.encode(), frame({"type": name, **fields}))

    return await made.stream(
        event("created", response=begun),
        lambda _, start, end: event("output_text.delta", delta="".join(answer.pieces[start:end])),
        event("completed", response=done),
    )
