"""Holds each request to the contract and to its model's context, and adds up the tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from app.backends.models import Backend
from app.contract.document import RequestRules
from app.contract.guard import guard_body
from app.http.errors import InvalidRequest
from app.inputs.check.counting import TokenCount, TokenCounter, TokenizerTime
from app.inputs.check.prompts import max_output_of, prompts_of
from app.inputs.check.report import Tokens
from app.inputs.reading.envelope import RequestLine
from slackwater._shared.reading.problems import Problem


@dataclass(slots=True)
class ModelLoad:
    """What the requests for one model that can run add up to."""

    input_tokens: int = 0
    max_output_tokens: int = 0
    requests: int = 0
    unlimited_requests: int = 0

    def expected_output(self, usual_answer: float) -> float:
        limited = usual_answer * (self.requests - self.unlimited_requests)
        return min(self.max_output_tokens, limited) + usual_answer * self.unlimited_requests


@dataclass(slots=True)
class Sizing:
    backends: Mapping[str, Backend]
    """One for each model that has any."""
    rules: RequestRules
    tenant: str
    waited: TokenizerTime = field(default_factory=TokenizerTime)
    loads: dict[str, ModelLoad] = field(default_factory=dict)
    is_exact: bool = True
    _counters: dict[str, TokenCounter] = field(default_factory=dict)

    def examine(self, request: RequestLine) -> Problem | None:
        try:
            guard_body(self.rules, self.tenant, request.body)
        except InvalidRequest as refusal:
            return Problem(refusal.code or "", refusal.message, request.line, refusal.param)
        model = request.model or ""
        return self._measure(request, model) if model in self.backends else None

    def totals(self) -> Tokens:
        loads = self.loads.values()
        is_unlimited = any(load.unlimited_requests for load in loads)
        return Tokens(
            input=sum(load.input_tokens for load in loads),
            max_output=None if is_unlimited else sum(load.max_output_tokens for load in loads),
            exact=self.is_exact,
        )

    def _measure(self, request: RequestLine, model: str) -> Problem | None:
        if model not in self._counters:
            self._counters[model] = TokenCounter(self.backends[model], model, self.waited)
        counter = self._counters[model]
        max_output = max_output_of(request.endpoint, request.body)
        # Generating needs room for one token at least.
        room = counter.context and counter.context - (max_output != 0)
        tokens, sequences, is_exact = 0, 0, True
        for prompt in prompts_of(request.endpoint, request.body):
            count = TokenCount(prompt, True) if isinstance(prompt, int) else counter.count(prompt)
            is_whole = isinstance(prompt, int) or prompt.is_whole
            if room and count.tokens > room and not _is_truncated(request):
                about = "" if count.is_counted and is_whole else "about "
                message = (
                    f"The prompt has {about}{count.tokens:,} tokens, and {model} takes {room:,}."
                )
                return Problem("context_length_exceeded", message, request.line, "body")
            tokens += min(count.tokens, room or count.tokens)
            sequences += 1
            is_exact &= count.is_counted and is_whole and not _is_truncated(request)
        self.is_exact &= is_exact
        load = self.loads.setdefault(model, ModelLoad())
        load.input_tokens += tokens
        load.max_output_tokens += (max_output or 0) * sequences
        load.requests += 1
        load.unlimited_requests += max_output is None
        return None


def _is_truncated(request: RequestLine) -> bool:
    return "truncate_prompt_tokens" in request.body or request.body.get("truncation") == "auto"
