"""Find out what a server does to one model's replies. Its flags show in no request or listing.

Parsers for reasoning and for tools rewrite chat's content, and default penalties or a
`max_new_tokens` change what a continued request means. Four tiny requests reveal them.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from app.ledger.outcomes import dig
from workers.engines.vllm import shaping
from workers.engines.vllm.assembly import is_plain, text_of
from workers.engines.vllm.client import Body, Client, is_ids, new_request_id
from workers.engines.vllm.failures import Failure, Kind
from workers.engines.vllm.shaping import CHAT, COMPLETIONS, RESPONSES
from workers.governor.work import Work

T = TypeVar("T")
Turn = Callable[[Work], AbstractAsyncContextManager[None]]
"""Waits until the engine has room for a piece of work, which lasts as long as the block."""

_QUESTION = "Count from one to twenty in words."
_MESSAGES = [{"role": "user", "content": _QUESTION}]
# Enough to get past an opening `<think>` and into text.
_TOKENS = 4
_PENALTIES = ("presence_penalty", "frequency_penalty")


@dataclass(frozen=True, slots=True)
class Defaults:
    """What the server fills in where a request is silent."""

    penalties: frozenset[str]
    """Those that are not zero."""
    max_tokens: int | None


@dataclass(frozen=True, slots=True)
class Traits:
    """With nothing known, every request is sent whole and unstreamed."""

    context: int | None = None
    tokenizes: bool = False
    patterns: dict[str, Body] = field(default_factory=dict)
    """By route, a real unstreamed reply, where it is the model's tokens as text and no more."""
    defaults: Defaults | None = None

    def streams(self, path: str, body: Body) -> bool:
        return path in self.patterns and shaping.may_stream(path, body)

    def resumes(self, path: str, body: Body) -> bool:
        defaults = self.defaults
        if not (defaults and self.context and {path, COMPLETIONS} <= self.patterns.keys()):
            return False
        # Depending on how it was set, the server's limit caps a larger one or gives way to it.
        beyond_cap = defaults.max_tokens and (shaping.token_limit(body) or 0) > defaults.max_tokens
        overridden = all(body.get(name) == 0 for name in defaults.penalties)
        return shaping.may_resume(path, body) and overridden and not beyond_cap


async def probe(client: Client, model: str, priority: int | None, turn: Turn) -> Traits:
    """Raises a `Failure` where the backend could not say now, and may later."""
    chat = await _if_served(client.tokenize({"model": model, "messages": _MESSAGES}))
    # A base model has no chat template.
    tokenized = chat or await _if_served(client.tokenize({"model": model, "prompt": _QUESTION}))
    if tokenized is None:
        return Traits()
    ids, context = tokenized

    async def ask(path: str, body: Body) -> Body | None:
        async with turn(Work(prompt_tokens=len(ids), max_tokens=body["max_tokens"])):
            return await _if_served(client.post(path, body, priority, new_request_id("probe")))

    patterns = {}
    prompts: dict[str, Body] = {CHAT: {"messages": _MESSAGES}, COMPLETIONS: {"prompt": ids}}
    for path, prompt in prompts.items():
        body = {"model": model, **prompt, "max_tokens": _TOKENS, "temperature": 0}
        body["return_token_ids"] = True
        reply = await ask(path, body)
        if reply and is_plain(path, reply) and await _is_own_tokens(client, model, path, reply):
            patterns[path] = reply
    if CHAT in patterns:
        # Many tool parsers run on chats without tools too. They pass ordinary text unchanged, and
        # give themselves away by turning an empty answer into null.
        reply = await ask(CHAT, _empty_chat(model, patterns[CHAT]["choices"][0]))
        if not reply or dig(reply["choices"][0], "message", "content") != "":
            del patterns[CHAT]

    defaults = None
    if chat and context and COMPLETIONS in patterns:
        async with turn(Work(prompt_tokens=len(ids), max_tokens=1)):
            defaults = await _if_served(_defaults(client, model, priority, context - len(ids)))
    return Traits(context, tokenizes=True, patterns=patterns, defaults=defaults)


def _empty_chat(model: str, earlier: Body) -> Body:
    """A chat that has to begin as the `earlier` choice did, and stops at its first character."""
    return {
        "model": model,
        "messages": _MESSAGES,
        "max_tokens": 1,
        "temperature": 0,
        "allowed_token_ids": earlier["token_ids"][:1],
        "stop": list(text_of(CHAT, earlier)[:1]),
    }


async def _is_own_tokens(client: Client, model: str, path: str, reply: Body) -> bool:
    choice = reply["choices"][0]
    ids = choice.get("token_ids")
    if not is_ids(ids):
        return False
    # The end token is among the ids, and not in the text.
    spoken = ids[:-1] if choice["finish_reason"] == "stop" else ids
    decoded = await _if_served(client.detokenize(model, spoken))
    # Some tokenizers drop a first space when there is no prompt before it.
    return decoded is not None and (
        decoded.rstrip("\ufffd").removeprefix(" ") == text_of(path, choice).removeprefix(" ")
    )


async def _defaults(client: Client, model: str, priority: int | None, room: int) -> Defaults | None:
    """The first event of a streamed response echoes the sampling parameters in force."""
    events: list[Body] = []

    def keep_and_hang_up(event: Body) -> bool:
        events.append(event)
        return True

    body = {"model": model, "input": _MESSAGES, "store": False}
    await client.stream(RESPONSES, body, priority, new_request_id("probe"), keep_and_hang_up)
    echoed: Any = dig(events[0], "response") if events else None
    limit = dig(echoed, "max_output_tokens")
    if not isinstance(limit, int):
        return None
    penalties = frozenset(name for name in _PENALTIES if echoed.get(name))
    return Defaults(penalties, limit if limit < room else None)


async def _if_served(request: Awaitable[T]) -> T | None:
    try:
        return await request
    except Failure as failure:
        # A proxy may keep a route from us with any status. The batch's own route will show
        # whether the key is wrong or the backend gone, and then this is asked again.
        passing = failure.status is None or failure.kind in (Kind.DECLINED, Kind.FAULT)
        if passing and failure.kind is not Kind.REJECTED:
            raise
        return None
