"""One line of a batch at one backend: sliced, streamed, paused and resumed into a single reply."""

from array import array
from collections.abc import Callable
from functools import partial

from app.ledger.outcomes import Answer
from workers.engines.vllm import control, shaping
from workers.engines.vllm.assembly import Leg, NotPlain, assemble, prepend
from workers.engines.vllm.client import Body, Client, is_ids, new_request_id
from workers.engines.vllm.cutting import find_cut, is_own_text
from workers.engines.vllm.failures import Failure, Kind
from workers.engines.vllm.probe import Traits
from workers.engines.vllm.shaping import COMPLETIONS
from workers.governor.work import Work

_STREAMING = {"return_token_ids": True, "stream_options": {"include_usage": True}}
_CACHE_KEYS: list[str] = ["model", "cache_salt"]
# An ordinary cut gives up a few tokens. One that loses more has met something it cannot get
# past, and pausing there again and again would keep the request from ever ending.
_STUCK_TOKENS = 64


class Call:
    """To pause it, cancel `run`. The next `run` carries on from what had been streamed."""

    def __init__(self, client: Client, traits: Traits, path: str, body: Body) -> None:
        self._client, self._traits, self._path = client, traits, path
        self._body = shaping.outgoing(body)
        self._detokenize = partial(client.detokenize, body["model"])
        size = shaping.measure(path, self._body)
        self.longest_prompt = max(size.prompts)
        self.work = Work(
            prompt_tokens=sum(min(one, traits.context or one) for one in size.prompts),
            max_tokens=size.max_tokens,
            sequences=size.sequences,
            streams=traits.streams(path, self._body),
            resumable=traits.resumes(path, self._body),
        )
        self.request_id = ""
        """That of the latest attempt."""
        self.wasted_tokens = 0
        """Generated, and then thrown away."""
        self.weights: str | None = None
        """Those that the latest attempt was sent to."""

        self._prompt_ids = array("I")
        self._leg: Leg | None = None
        # The part of the answer that earlier legs have settled.
        self._kept_ids: list[int] = []
        self._kept_text = ""
        self._identity: Body = {}
        self._role: str | None = None

    @property
    def body(self) -> Body:
        return self._body

    async def tokenize(self) -> None:
        """Replace the estimate with the prompt's ids, where they can be had."""
        request = shaping.tokenizer_request(self._path, self._body)
        if request is None or not self._traits.tokenizes:
            return
        # An answer that has been resumed rests on the engine's own account of the prompt.
        ids = list(self._prompt_ids) if self._kept_ids else request.get("prompt")
        if not is_ids(ids):
            try:
                ids, _ = await self._client.tokenize(request)
            except Failure:
                # The request itself will meet the same trouble, and it is dealt with there.
                return
        self._prompt_ids = array("I", ids or ())
        self.longest_prompt = len(self._prompt_ids)
        fits = self.longest_prompt < (self._traits.context or self.longest_prompt + 1)
        # One that does not fit is refused before it reaches the engine, and costs nothing.
        self.work.prompt_tokens = self.longest_prompt if fits else 1
        self.work.sliceable = fits and COMPLETIONS in self._traits.patterns

    def shared_prefix(self, other: "Call") -> int:
        """How many prompt tokens would be in the cache after `other` has run."""
        if any(self._body.get(name) != other._body.get(name) for name in _CACHE_KEYS):
            return 0
        ours, theirs = self._prompt_ids, other._prompt_ids
        low, high = 0, min(len(ours), len(theirs), self.work.prompt_tokens)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if ours[:middle] == theirs[:middle] else (low, middle - 1)
        return low

    async def warm(self, upto: int, priority: int | None) -> None:
        """Put the first `upto` ids of prompt and output in the prefix cache."""
        ids = [*self._prompt_ids, *self._kept_ids, *(self._leg.ids if self._leg else ())]
        body = {name: self._body[name] for name in _CACHE_KEYS if name in self._body}
        body |= {"prompt": ids[:upto], "max_tokens": 1, "temperature": 0}
        try:
            await self._client.post(COMPLETIONS, body, priority, new_request_id("slice"))
        except Failure as failure:
            if failure.kind not in (Kind.REJECTED, Kind.FAULT):
                raise
            # A slice is our own idea, and the line must not fail for it.
            self.work.sliceable = False
            raise Failure(Kind.INTERRUPTED, failure.message, broke=failure.broke) from failure

    async def run(
        self, priority: int | None, on_tokens: Callable[[int], None], group: int = 1
    ) -> Answer:
        """`group` is how many tokens the server may gather into one event, after the first."""
        await self._settle()
        self.request_id = new_request_id()
        if not self.work.streams:
            return await self._client.answer(self._path, self._body, priority, self.request_id)
        try:
            reply = await self._stream(priority, on_tokens, group)
        except NotPlain:
            self._fall_back()
            raise Failure(Kind.INTERRUPTED, "The stream was not plain text.") from None
        except Failure as failure:
            if not (self._kept_ids and failure.kind is Kind.REJECTED):
                raise
            # What was refused is our continuation, and not the user's request.
            self._fall_back()
            raise Failure(Kind.INTERRUPTED, failure.message, broke=failure.broke) from failure
        return Answer(200, reply, self.request_id, resumed=bool(self._kept_ids))

    async def send_control(self, priority: int | None) -> None:
        await control.send_control(self._client, self._path, self._body["model"], priority)

    def discard(self) -> None:
        """Throw away the answer so far."""
        self.wasted_tokens += len(self._kept_ids) + (len(self._leg.ids) if self._leg else 0)
        self._leg, self._kept_ids, self._kept_text = None, [], ""

    async def _stream(
        self, priority: int | None, on_tokens: Callable[[int], None], group: int
    ) -> Body:
        kept = len(self._kept_ids)
        path, body = (COMPLETIONS, self._continuation()) if kept else (self._path, self._body)
        leg = self._leg = Leg(path)

        def on_event(event: Body) -> None:
            if count := leg.add(event):
                on_tokens(count)

        body = body | _STREAMING | ({"stream_interval": group} if group > 1 else {})
        await self._client.stream(path, body, priority, self.request_id, on_event)
        reply = assemble(self._path, self._traits.patterns[self._path], leg, leg.role or self._role)
        if not kept:
            return reply
        if not await is_own_text(leg, self._detokenize):
            raise NotPlain
        return prepend(self._path, reply, self._identity, self._kept_text, kept)

    def _continuation(self) -> Body:
        traits, body = self._traits, self._body
        assert traits.context and traits.defaults
        # Always explicit: /v1/completions defaults to 16, and a server's limit would count anew.
        limit = shaping.token_limit(body) or traits.defaults.max_tokens or traits.context
        limit = min(limit, traits.context - len(self._prompt_ids))
        return {name: body[name] for name in shaping.CARRIED_FIELDS.intersection(body)} | {
            "prompt": [*self._prompt_ids, *self._kept_ids],
            "max_tokens": limit - len(self._kept_ids),
        }

    async def _settle(self) -> None:
        """Keep what can be kept of the last leg.

        Not done at the pause itself, when a chat has just arrived and needs the API server.
        """
        leg = self._leg
        if not self.work.resumable:
            self.discard()
        elif leg is not None:
            try:
                cut = await find_cut(leg, shaping.stop_strings(self._body), self._detokenize)
            except Failure:
                self.work.resumable = False
                self.discard()
                return
            if cut.tokens and not self._kept_ids:
                # The engine's own account of the prompt, where /tokenize gave only its likeness.
                self._prompt_ids, self._identity = array("I", leg.prompt_ids), leg.identity
                self._role = leg.role
            self._kept_ids += leg.ids[: cut.tokens]
            self._kept_text += cut.text
            self._leg = None
            self.wasted_tokens += len(leg.ids) - cut.tokens
            self.work.resumable = len(leg.ids) - cut.tokens <= _STUCK_TOKENS

    def _fall_back(self) -> None:
        """Start again, with the request exactly as the user wrote it."""
        self.discard()
        self.work.streams = self.work.resumable = False
