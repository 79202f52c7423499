"""Fills a backend to count its slots, and sees whether priority reorders its queue.

No route reveals either. The probe's requests are all less urgent than chat, but for some seconds
they hold every slot.
"""

import asyncio
from contextlib import suppress
from typing import Any

from app.ledger.outcomes import Answer
from workers.doctor.checks import read_sample
from workers.doctor.findings import Diagnosis, Level
from workers.engines.vllm.client import REQUEST_ID, Client, new_request_id
from workers.engines.vllm.failures import Failure
from workers.governor.signals import EngineSample

LONGEST_SECONDS = 90

_MOST_SEQUENCES = 2200
_LARGEST_GROUP = 128
_HOLDER_TOKENS = 2000
_HOLDER_PRIORITY, _URGENT_PRIORITY = 20, 10
# The gauges trail an arrival or an abort by a step or two.
_SETTLING_STEPS = 5


class _Inconclusive(Exception):
    pass


async def wake_plugin(client: Client, card: dict[str, Any]) -> None:
    """A plugin says whether it paces only after the engine's first step, so cause one."""
    sample = await read_sample(client.url)
    if sample and sample.plugin and sample.plugin.active is None:
        with suppress(Failure):
            await _Filler(client, card).ask(_HOLDER_PRIORITY)


async def probe(client: Client, card: dict[str, Any], sees: bool, diagnosis: Diagnosis) -> None:
    """`sees` says whether `/metrics` describes the one server that takes the requests."""
    load = _Filler(client, card)
    try:
        async with asyncio.timeout(LONGEST_SECONDS):
            await _examine(load, sees, diagnosis)
    except TimeoutError:
        diagnosis.add(Level.WARNING, f"The probe gave up after {LONGEST_SECONDS} s.")
    except _Inconclusive as cause:
        diagnosis.add(Level.WARNING, f"The probe could not finish: {cause}.")
    finally:
        await load.release()


async def _examine(load: "_Filler", sees: bool, diagnosis: Diagnosis) -> None:
    try:
        await load.ask(_HOLDER_PRIORITY)
    except Failure as failure:
        cause = f"it needs a model that generates text, and /v1/completions said: {failure}"
        raise _Inconclusive(cause.rstrip(".")) from failure
    if not sees:
        raise _Inconclusive("it needs the /metrics of a single server")

    full = await load.fill()
    if full.kv_usage > 0.95:
        raise _Inconclusive(f"the KV cache filled before the slots, at {full.running} sequences")
    diagnosis.observed["max_num_seqs"] = slots = full.running // full.ranks
    diagnosis.add(Level.OK, f"The engine has {slots} slots{' in each rank' * (full.ranks > 1)}.")
    if await load.urgent_request_passes():
        diagnosis.observed["scheduling_policy"] = "priority"
        diagnosis.add(
            Level.OK, "Priority works: an urgent request passed earlier ones in the queue."
        )
    else:
        diagnosis.observed["scheduling_policy"] = "fcfs"
        text = "The backend ignores priority: an urgent request waited behind earlier ones."
        diagnosis.add(Level.WARNING, text, "Start vLLM with --scheduling-policy priority.")


class _Filler:
    def __init__(self, client: Client, card: dict[str, Any]) -> None:
        self._client, self._model = client, card["id"]
        longest = card.get("max_model_len") or _HOLDER_TOKENS
        self._holder_tokens = min(_HOLDER_TOKENS, longest - 8)
        self._requests: list[asyncio.Task[Answer]] = []
        self._holders: list[asyncio.Task[Answer]] = []
        self._held = 0

    def ask(self, priority: int, tokens: int = 1, sequences: int = 1) -> asyncio.Task[Answer]:
        body = {"model": self._model, "prompt": "Once", "max_tokens": tokens, "ignore_eos": True}
        # vLLM refuses several choices under greedy sampling, which a server may default to.
        body |= {"n": sequences, "temperature": 1.0}
        headers = {REQUEST_ID: new_request_id("probe")}
        request = asyncio.create_task(
            self._client.answer("/v1/completions", body, priority, headers)
        )
        self._requests.append(request)
        return request

    async def fill(self) -> EngineSample:
        """Add sequences until some stay in the queue, in every rank."""
        while self._held < _MOST_SEQUENCES:
            sequences = min(max(1, self._held), _LARGEST_GROUP)
            self._holders.append(self.ask(_HOLDER_PRIORITY, self._holder_tokens, sequences))
            self._held += sequences
            sample = await self._settled(self._held)
            # Enough must wait that one is left after a slot has been freed.
            if sample.waiting > 2 * sample.ranks:
                return sample
        raise _Inconclusive(f"{self._held} sequences did not fill the engine")

    async def urgent_request_passes(self) -> bool:
        urgent = self.ask(_URGENT_PRIORITY)
        before = await self._settled(self._held + 1)
        if before.ranks > 1:
            raise _Inconclusive("priority can be probed only on a single data-parallel rank")
        self._holders.pop(0).cancel()
        self._held -= 1
        while True:
            after = await self._settled(self._held)
            if urgent.done():
                return not urgent.exception() and after.waiting > 0
            # The freed slot has gone to someone else. With only us there, that was an earlier one.
            if after.first_tokens > before.first_tokens:
                await asyncio.wait([urgent], timeout=1)
                if urgent.done():
                    continue
                if max(s.running + s.waiting for s in (before, after)) > self._held + 2:
                    raise _Inconclusive("other traffic took the slot meant to test priority")
                return False

    async def release(self) -> None:
        for request in self._requests:
            request.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)

    async def _settled(self, sequences: int) -> EngineSample:
        """A reading some steps after the engine has that many."""
        start = None
        while True:
            sample = await read_sample(self._client.url)
            if sample is None:
                raise _Inconclusive("/metrics stopped answering")
            for holder in filter(asyncio.Task.done, self._holders):
                if failure := holder.exception():
                    raise _Inconclusive(f"at {self._held} sequences the backend said: {failure}")
                raise _Inconclusive("its requests ended before the engine was full")
            if start is None and sample.running + sample.waiting >= sequences:
                start = sample
            steps = (sample.token_gaps - (start or sample).token_gaps) / max(1, sample.running)
            if steps >= _SETTLING_STEPS:
                return sample
            await asyncio.sleep(0.02)
