"""A model runner that knows only what each `SchedulerOutput` says, and checks that it adds up.

Each place in its KV cache holds a hash of all tokens up to there. So a block that was lost, handed
to two requests or wrongly taken for a prefix hit is noticed when it is next read.
"""

import random
from itertools import accumulate

import torch
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput

from tests.plugin.real.building import BLOCK, WINDOW

_LOAD_STEPS = 5


def answer_to(ask, spare=0):
    return [hash((ask.prompt, n)) % 1000 for n in range(ask.answer_tokens + spare)]


def result_for(names, sampled):
    index = {"req_id_to_index": {name: n for n, name in enumerate(names)}}
    has_index = index.keys() <= ModelRunnerOutput.__dataclass_fields__.keys()
    return ModelRunnerOutput(names, sampled_token_ids=sampled, **(index if has_index else {}))


class _Sequence:
    def __init__(self, ask):
        self.ask = ask
        self.tokens = [*ask.prompt, *answer_to(ask, spare=16)]
        self.kv = list(accumulate(self.tokens, lambda *both: hash(both), initial=ask.adapter))[1:]
        self.known = len(ask.prompt)
        self.computed = 0
        self.blocks = None
        """Those of each KV group. None unless it has a slot."""
        self.accepted = 0
        self.lost_state = self.resumes_from_cache = False


class Runner:
    def __init__(self, setup, asks, is_cut_by_plugin):
        self._setup, self._random = setup, random.Random(0)
        self._asks = {ask.name: ask for ask in asks}
        self._is_cut_by_plugin = is_cut_by_plugin
        """vLLM's own cuts are at times wrong too, so only the plugin's are judged."""
        self._sequences = {}
        self._cache = [[None] * BLOCK for _ in range(setup.blocks)]
        self._encoded = set()
        self._loads = []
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
            known = new.prefill_token_ids if self._setup.new_runner else new.prompt_token_ids
            self._seat(new.req_id, new.block_ids, new.num_computed_tokens, len(known))
        cached = output.scheduled_cached_reqs
        for n, name in enumerate(cached.req_ids):
            blocks, computed = cached.new_block_ids[n], cached.num_computed_tokens[n]
            if name in getattr(cached, "resumed_req_ids", ()):
                known = len(self._asks[name].prompt) + cached.num_output_tokens[n]
                self._seat(name, blocks, computed, known)
                continue
            sequence = self._sequences[name]
            for held, new in zip(sequence.blocks, blocks or (), strict=False):
                held += new
            unheard = self._rejected.get(name, 0) if overlapped else 0
            assert computed - unheard == sequence.computed, name
        self._check_limits(output)
        self._encoded.difference_update(output.free_encoder_mm_hashes)
        for name, images in output.scheduled_encoder_inputs.items():
            self._encoded.update(f"{name}/{self._asks[name].images[n][0]}" for n in images)
        self._note_absences(output)

        names = list(output.num_scheduled_tokens)
        if names:
            self._rejected = {}
        sampled = [self._compute(name, output) for name in names]
        result = result_for(names, [] if self._setup.pooling else sampled)
        if self._setup.pooling:
            result.pooler_output = [torch.zeros(1) if tokens else None for tokens in sampled]
        if self._setup.connector:
            result.kv_connector_output = self._load(output.kv_connector_metadata.loads)
        return result

    def drafts(self):
        names = list(self._rejected)
        counts = [self._random.randint(0, self._setup.drafts) for _ in names]
        return DraftTokenIds(names, [[0] * count for count in counts])

    def _seat(self, name, blocks, computed, known):
        sequence = self._sequences[name]
        assert sequence.blocks is None, f"the runner was not told that {name} was preempted"
        sequence.blocks, sequence.computed = [list(group) for group in blocks], computed
        sequence.known, sequence.accepted, sequence.lost_state = known, 0, False
        sequence.resumes_from_cache = computed > 0

    def _load(self, started):
        self._loads += [[_LOAD_STEPS, *load] for load in started]
        for load in self._loads:
            load[0] -= 1
        ended = [load[1:] for load in self._loads if not load[0]]
        self._loads = [load for load in self._loads if load[0]]
        for name, blocks, tokens in ended:
            for at, value in enumerate(_Sequence(self._asks[name]).kv[:tokens]):
                self._cache[blocks[at // BLOCK]][at % BLOCK] = value
        return KVConnectorOutput(finished_recving={name for name, *_ in ended})

    def _note_absences(self, output):
        """The old runner forgets the accepted drafts of a request that is not in a step."""
        setup = self._setup
        has_room = output.total_num_scheduled_tokens + setup.drafts < setup.tokens
        if "recurrent" in setup.groups and not setup.new_runner and has_room:
            for name, sequence in self._sequences.items():
                if name not in output.num_scheduled_tokens and not output.preempted_req_ids:
                    sequence.lost_state |= sequence.accepted > 0

    def _check_limits(self, output):
        setup, scheduled = self._setup, output.num_scheduled_tokens
        told = [new.req_id for new in output.scheduled_new_reqs]
        assert sorted(told + output.scheduled_cached_reqs.req_ids) == sorted(scheduled)
        assert sum(scheduled.values()) == output.total_num_scheduled_tokens <= setup.tokens
        assert (
            sum(sequence.blocks is not None for sequence in self._sequences.values()) <= setup.slots
        )
        assert len({self._asks[name].adapter for name in scheduled} - {0}) <= setup.adapters

    def _check_piece(self, sequence, start, end):
        setup, name = self._setup, sequence.ask.name
        assert start < end <= sequence.known, name
        assert not sequence.lost_state, f"{name} goes on from the state of the wrong token"
        assert setup.chunked or end == sequence.known, f"{name} was cut"
        judged = end < sequence.known and self._is_cut_by_plugin(name)
        for offset, length in sequence.ask.images:
            if start < offset + length and offset < end:
                assert f"{name}/{offset}" in self._encoded, f"{name} reads an image that is gone"
            cut = offset < end < offset + length
            assert not (cut and judged and setup.whole_images), f"an image of {name} was cut"
        if judged and "recurrent" in setup.groups and not sequence.ask.images:
            assert end > 1, f"{name} starts as a decode, from another's state"
        assert not (judged and sequence.ask.seed and "recurrent" not in setup.groups), name

    def _compute(self, name, output):
        sequence = self._sequences[name]
        drafts = output.scheduled_spec_decode_tokens.get(name, ())
        start = sequence.computed
        end = start + output.num_scheduled_tokens[name] - len(drafts)
        self._check_piece(sequence, start, end)
        # The scheduler pads a prompt's last token with drafts that cannot be right.
        is_padding = -1 in drafts and end == len(sequence.ask.prompt)
        sequence.accepted = accepted = 0 if is_padding else self._random.randint(0, len(drafts))
        sequence.computed = end + accepted
        for kind, blocks in zip(self._setup.groups, sequence.blocks, strict=False):
            if kind == "recurrent":
                self._advance_state(sequence, blocks, start)
                continue
            first = {"full": 0, "window": max(0, start - WINDOW + 1)}.get(kind, start)
            held = [place for block in blocks for place in self._cache[block]]
            assert held[first:start] == sequence.kv[first:start], f"{name} reads another's KV"
            for at in range(start, end + len(drafts)):
                self._cache[blocks[at // BLOCK]][at % BLOCK] = sequence.kv[at]
        sequence.resumes_from_cache = False
        if end < sequence.known:
            return []
        self._rejected[name] = len(drafts) - accepted
        sequence.known += 1 + accepted
        return sequence.tokens[end : sequence.known]

    def _advance_state(self, sequence, blocks, start):
        """A block has the state at the end of the last piece in it, which a prefix hit reads."""
        if not self._setup.caching:
            return
        if sequence.resumes_from_cache:
            state = self._cache[blocks[(start - 1) // BLOCK]][0]
            assert state == sequence.kv[start - 1], f"{sequence.ask.name} hit the wrong state"
        end = sequence.computed
        boundary = (
            [end // BLOCK * BLOCK] if sequence.accepted and end // BLOCK > start // BLOCK else []
        )
        for stop in (*boundary, end):
            self._cache[blocks[(stop - 1) // BLOCK]][0] = sequence.kv[stop - 1]
