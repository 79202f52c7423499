"""A model runner that knows only what each `SchedulerOutput` says, and checks that it adds up.

Each place in its KV cache holds a hash of all tokens up to there. So a block that was lost, handed
to two requests or wrongly taken for a prefix hit is noticed when it is next read.
"""

import random
from itertools import accumulate

import torch
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from tests.plugin.real.building import BLOCK


def answer_to(ask, spare=0):
    return [hash((ask.prompt, n)) % 1000 for n in range(ask.answer_tokens + spare)]


class _Sequence:
    def __init__(self, ask):
        self.ask = ask
        self.tokens = [*ask.prompt, *answer_to(ask, spare=16)]
        self.kv = list(accumulate(self.tokens, lambda *both: hash(both), initial=ask.adapter))[1:]
        self.known = len(ask.prompt)
        self.computed = 0
        self.blocks = None
        """None unless it has a slot."""


class Runner:
    def __init__(self, setup, asks):
        self._setup, self._random = setup, random.Random(0)
        self._asks = {ask.name: ask for ask in asks}
        self._sequences = {}
        self._cache = [[None] * BLOCK for _ in range(setup.blocks)]
        self._rejected = {}
        """For each request that sampled in the last step, how many of its drafts were wrong."""

    def execute(self, output, overlapped):
        for name in output.finished_req_ids:
            self._sequences.pop(name, None)
        for name in output.preempted_req_ids - output.finished_req_ids:
            self._sequences[name].blocks = None
        for new in output.scheduled_new_reqs:
            assert self._setup.new_runner or new.req_id not in self._sequences
            self._sequences.setdefault(new.req_id, _Sequence(self._asks[new.req_id]))
            self._seat(new.req_id, new.block_ids, new.num_computed_tokens)
        cached = output.scheduled_cached_reqs
        for name, blocks, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            if name in cached.resumed_req_ids:
                self._seat(name, blocks, computed)
                continue
            sequence = self._sequences[name]
            sequence.blocks += blocks[0] if blocks else []
            unheard = self._rejected.get(name, 0) if overlapped else 0
            assert computed - unheard == sequence.computed, name
        self._check_limits(output)

        names = list(output.num_scheduled_tokens)
        if names:
            self._rejected = {}
        sampled = [self._compute(name, output) for name in names]
        result = ModelRunnerOutput(names, {name: n for n, name in enumerate(names)})
        if self._setup.pooling:
            result.pooler_output = [torch.zeros(1) if tokens else None for tokens in sampled]
        else:
            result.sampled_token_ids = sampled
        return result

    def drafts(self):
        names = list(self._rejected)
        counts = [self._random.randint(0, self._setup.drafts) for _ in names]
        return DraftTokenIds(names, [[0] * count for count in counts])

    def _seat(self, name, blocks, computed):
        sequence = self._sequences[name]
        assert sequence.blocks is None, f"the runner was not told that {name} was preempted"
        sequence.blocks, sequence.computed = list(blocks[0]) if blocks else [], computed

    def _check_limits(self, output):
        setup, scheduled = self._setup, output.num_scheduled_tokens
        told = [new.req_id for new in output.scheduled_new_reqs]
        assert sorted(told + output.scheduled_cached_reqs.req_ids) == sorted(scheduled)
        assert sum(scheduled.values()) == output.total_num_scheduled_tokens <= setup.tokens
        assert sum(one.blocks is not None for one in self._sequences.values()) <= setup.slots
        assert len({self._asks[name].adapter for name in scheduled} - {0}) <= setup.adapters

    def _compute(self, name, output):
        sequence = self._sequences[name]
        drafts = output.scheduled_spec_decode_tokens.get(name, ())
        start = sequence.computed
        end = start + output.num_scheduled_tokens[name] - len(drafts)
        assert start < end <= sequence.known, name
        assert self._setup.chunked or end == sequence.known, f"{name} was cut"
        accepted = self._random.randint(0, len(drafts))
        sequence.computed = end + accepted
        if self._setup.blocks > 1:
            held = [place for block in sequence.blocks for place in self._cache[block]]
            assert held[:start] == sequence.kv[:start], f"{name} reads KV that is not its own"
            for at in range(start, end + len(drafts)):
                self._cache[sequence.blocks[at // BLOCK]][at % BLOCK] = sequence.kv[at]
        if end < sequence.known:
            return []
        self._rejected[name] = len(drafts) - accepted
        sequence.known += 1 + accepted
        return sequence.tokens[end : sequence.known]
