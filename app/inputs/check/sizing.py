"""Holds each request to the contract and to its model's context, and adds up the tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf

from app.backends.models import Backend
from app.contract.document import RequestRules
from app.contract.guard import guard_body
from app.http.errors import InvalidRequest
from app.inputs.check.counting import TokenCounter, TokenizerTime
from app.inputs.check.prompts import max_output_of, prompts_of
from app.inputs.check.report import Tokens
from app.inputs.reading.envelope import RequestLine
from slackwater._shared.reading.problems import InputProblem


@dataclass(slots=True)
class ModelLoad:
    """What the requests for one model that can run add up to."""

    input_tokens: int = 0
    requests: int = 0
    max_output_tokens: float = 0
    """Infinite if some request sets no limit."""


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

    def examine(self, request: RequestLine) -> InputProblem | None:
        try:
            guard_body(self.rules, self.tenant, request.body)
        except InvalidRequest as refusal:
            return InputProblem(refusal.code or "", refusal.message, request.line, refusal.param)
        model = request.model or ""
        return self._measure(request, model) if model in self.backends else None

    def totals(self) -> Tokens:
        read = sum(load.input_tokens for load in self.loads.values())
        most = sum(load.max_output_tokens for load in self.loads.values())
        return Tokens(
            input=read, max_output=None if most == inf else int(most), exact=self.is_exact
        )

    def _measure(self, request: RequestLine, model: str) -> InputProblem | None:
        if model not in self._counters:
            self._counters[model] = TokenCounter(self.backends[model], model, self.waited)
        counter, body = self._counters[model], request.body
        max_output = max_output_of(request.endpoint, body)
        # Generating needs room for one token at least.
        room = counter.context and counter.context - (max_output != 0)
        is_cut = "truncate_prompt_tokens" in body or body.get("truncation") == "auto"
        tokens, sequences, is_exact = 0, 0, not is_cut
        for count in map(counter.count, prompts_of(request.endpoint, body)):
            if room and count.tokens > room and not is_cut:
                about = "" if count.is_exact else "about "
                message = (
                    f"The prompt has {about}{count.tokens:,} tokens, and {model} takes {room:,}."
                )
                return InputProblem("context_length_exceeded", message, request.line, "body")
            tokens += min(count.tokens, room or count.tokens)
            sequences += 1
            is_exact &= count.is_exact
        self.is_exact &= is_exact
        load = self.loads.setdefault(model, ModelLoad())
        load.input_tokens += tokens
        load.requests += 1
        load.max_output_tokens += inf if max_output is None else max_output * sequences
        return None
