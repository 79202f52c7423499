"""Counts tokens with a backend's tokenizer, which chat shares, and estimates the rest."""

import asyncio
import json
import time
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp

from app.backends.models import Backend
from app.backends.repository import api_key
from app.backends.tls import tls_context
from app.inputs.check.prompts import Prompt
from app.ledger.outcomes import dig

_TIMEOUT_SECONDS = 10
# No token is shorter than a byte, so a prompt with this much room for a template surely fits.
_TEMPLATE_TOKENS = 128
# A prompt with this many bytes for each token of context is not worth the engine's time.
_HOPELESS_BYTES_PER_TOKEN = 32
# One check waits for tokenizers this long, and then up to the second for prompts that may not fit.
_SECONDS_FOR_ANY, _SECONDS_FOR_LONG = 15.0, 60.0


@dataclass(slots=True)
class TokenizerTime:
    spent_seconds: float = 0.0


class TokenCount(NamedTuple):
    tokens: int
    is_exact: bool


@dataclass(slots=True)
class _Fit:
    """Tokens against bytes as a straight line. A ratio would scale a chat template up as well."""

    samples: int = 0
    mean_size: float = 0.0
    mean_tokens: float = 0.0
    # Four bytes to a token, until prompts that differ by some hundred bytes say otherwise.
    size_spread: float = 10_000.0
    joint_spread: float = 2_500.0

    def add(self, size: int, tokens: int) -> None:
        self.samples += 1
        offset = size - self.mean_size
        self.mean_size += offset / self.samples
        self.mean_tokens += (tokens - self.mean_tokens) / self.samples
        self.size_spread += offset * (size - self.mean_size)
        self.joint_spread += offset * (tokens - self.mean_tokens)

    def estimate(self, size: int) -> int:
        slope = self.joint_spread / self.size_spread
        return max(1, round(self.mean_tokens + slope * (size - self.mean_size)))


class TokenCounter:
    """For one model. It asks for one prompt at a time."""

    def __init__(self, backend: Backend, model: str, waited: TokenizerTime) -> None:
        context = dig(backend.models, model, "max_model_len")
        self.context: int | None = context if isinstance(context, int) else None
        self.is_available = True
        self._url, self._tls = f"{backend.url}/tokenize", tls_context(backend)
        self._headers = {"Authorization": f"Bearer {key}"} if (key := api_key(backend)) else {}
        self._model, self._waited, self._fit = model, waited, _Fit()

    def count(self, prompt: Prompt | int) -> TokenCount:
        if isinstance(prompt, int):
            return TokenCount(prompt, is_exact=True)
        size = len(json.dumps(prompt.fields, ensure_ascii=False).encode())
        if self.is_available and self._is_worth_asking(size):
            started, tokens = time.monotonic(), asyncio.run(self._ask(prompt))
            self._waited.spent_seconds += time.monotonic() - started
            if tokens is not None:
                self._fit.add(size, tokens)
                return TokenCount(tokens, is_exact=prompt.is_whole)
        return TokenCount(self._fit.estimate(size), is_exact=False)

    def _is_worth_asking(self, size: int) -> bool:
        if self.context and size > self.context * _HOPELESS_BYTES_PER_TOKEN:
            return False
        is_long = self.context is not None and size + _TEMPLATE_TOKENS > self.context
        return self._waited.spent_seconds < (_SECONDS_FOR_LONG if is_long else _SECONDS_FOR_ANY)

    async def _ask(self, prompt: Prompt) -> int | None:
        body = prompt.fields | {"model": self._model}
        timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
        try:
            async with (
                aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session,
                session.post(self._url, json=body, ssl=self._tls, allow_redirects=False) as reply,
            ):
                if reply.status == 200:
                    return int(json.loads(await reply.read())["count"])
                # These statuses are about this prompt alone.
                self.is_available = reply.status in (400, 422, 500)
        except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError):
            self.is_available = False
        return None
