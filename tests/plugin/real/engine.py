"""Step a scheduler as vLLM's engine does, on a clock of our own, and check every step."""

from collections import defaultdict, deque
from concurrent.futures import Future
from types import SimpleNamespace

from vllm.v1.request import RequestStatus

from slackwater_vllm.settings import Settings
from tests.plugin.real.building import build, request_for
from tests.plugin.real.runner import Runner, answer_to

_GRAMMAR = SimpleNamespace(validate_tokens=lambda tokens: tokens)
_MOST_STEPS = 8000


class Engine:
    def __init__(self, setup, asks, stock=False, config=None):
        self.setup, self.asks, self.now = setup, {ask.name: ask for ask in asks}, 0.0
        self.scheduler = build(setup, stock, config)
        if self.paces:
            self.scheduler.reports = True
            self.scheduler.tracker.set_clocks(lambda: self.now, lambda: self.now)
        self.batch_priority = Settings().batch_priority
        self.steps, self.stats = [], []
        self.answers, self.ended, self.aborted = defaultdict(list), set(), set()
        self.in_flight = deque()
        self._runner, self._busy_until = Runner(setup, asks), 0.0
        self._was_reconfigured = False
        self._grammars = defaultdict(Future)
        events = [(ask.at, self._add, ask) for ask in asks]
        events += [(ask.grammar_at, self._compile, ask) for ask in asks if ask.grammar_at]
        events += [(ask.abort_at, self._abort, ask) for ask in asks if ask.abort_at]
        self._events = deque(sorted(events, key=lambda event: event[0]))

    @property
    def paces(self):
        return getattr(self.scheduler, "tracker", None) is not None

    def run(self):
        """Until every request has its whole answer, and nothing is left behind."""
        scheduler = self.scheduler
        while self._events or self.in_flight or scheduler.has_requests():
            assert len(self.steps) < _MOST_STEPS, f"starved: {list(scheduler.requests)}"
            self.step()
        assert self.ended | self.aborted == set(self.asks)
        for name in () if self.setup.pooling else self.ended:
            assert self.answers[name] == answer_to(self.asks[name]), name
        assert not scheduler.requests
        assert scheduler.get_request_counts() == (0, 0)
        assert scheduler.max_num_scheduled_tokens == self.setup.tokens
        pool = scheduler.kv_cache_manager.block_pool
        free = [block.block_id for block in pool.free_block_queue.get_all_free_blocks()]
        assert sorted(free) == list(range(1, self.setup.blocks))
        assert pool.get_num_free_blocks() == len(free)
        if self.paces:
            assert not scheduler.tracker.chats
            assert not scheduler.tracker.batch
        return self

    def step(self):
        scheduler, executed, collects = self.scheduler, False, True
        if not (self.in_flight or scheduler.has_requests()):
            self.now = max(self.now, self._events[0][0])
        self._take_events()
        if scheduler.has_requests():
            executed = self._schedule()
            has_room = self.setup.asynchronous and len(self.in_flight) < 2
            collects = not (has_room and (executed or scheduler.has_requests()))
        if collects and self.in_flight:
            self._collect()
        if executed and self.setup.drafts and not self.setup.asynchronous:
            scheduler.update_draft_token_ids(self._runner.drafts())
        if not executed and scheduler.has_requests():
            # The engine sleeps for 1 ms. A long rest passes in fewer and longer empty steps here.
            self.now += 0.001 + min(max(self.now - self._busy_until, 0.0), 0.2)

    def is_batch(self, name):
        return self.asks[name].priority >= self.batch_priority

    def _schedule(self):
        output = self.scheduler.schedule()
        self.steps.append(output)
        if self.paces:
            self._check_chat_comes_first(output)
        overlapped = any(step.num_scheduled_tokens for step, *_ in self.in_flight)
        result = self._runner.execute(output, overlapped)
        if tokens := output.total_num_scheduled_tokens:
            self._busy_until = max(self._busy_until, self.now) + 0.01 + 0.0002 * tokens
        self.in_flight.append((output, result, self._busy_until))
        return tokens > 0

    def _collect(self):
        output, result, done_at = self.in_flight.popleft()
        self.now = max(self.now, done_at)
        # The engine acts on aborts before it reads the output of the step that they met.
        while self._events and self._events[0][0] <= self.now and self._events[0][1] == self._abort:
            self._abort(self._events.popleft()[2])
        for outputs in self.scheduler.update_from_output(output, result).values():
            for one in outputs.outputs:
                assert one.request_id not in self.ended
                self.answers[one.request_id] += one.new_token_ids
                if one.finished:
                    self.ended.add(one.request_id)
            if stats := outputs.scheduler_stats:
                self.stats.append(stats)
                waiting = stats.num_waiting_reqs + getattr(stats, "num_skipped_waiting_reqs", 0)
                assert not self.paces or waiting == len(self._waiting_chats())

    def _waiting_chats(self):
        return [
            request
            for name, request in self.scheduler.requests.items()
            if not self.is_batch(name) and request.status != RequestStatus.RUNNING
        ]

    def _check_chat_comes_first(self, output):
        holders = [one for one in self.scheduler.running if self.is_batch(one.request_id)]
        for one in holders:
            if self.asks[one.request_id].seed and not self._was_reconfigured:
                assert one.num_computed_tokens >= one.num_tokens - 1, "a seeded prompt was cut"
        if not holders:
            return
        assert all(map(self.is_batch, output.preempted_req_ids)), "a chat was preempted"
        ready = [one for one in self._waiting_chats() if "WAITING_FOR" not in one.status.name]
        if ready:
            assert not any(map(self.is_batch, output.num_scheduled_tokens)), "a chat was passed"
            assert self._waits_for_chat(min(ready), output), "a chat waits for batch work"

    def _waits_for_chat(self, chat, output):
        setup, ask = self.setup, self.asks[chat.request_id]
        least = 1 + setup.drafts if setup.chunked else chat.num_tokens
        adapters = {self.asks[name].adapter for name in output.num_scheduled_tokens} - {0}
        others = [one for one in self.scheduler.running if not self.is_batch(one.request_id)]
        return (
            output.total_num_scheduled_tokens + least > setup.tokens
            or (ask.adapter and ask.adapter not in adapters and len(adapters) == setup.adapters)
            or (ask.images and any(one.has_encoder_inputs for one in others))
            or getattr(chat, "num_stale_output_tokens", 0)
        )

    def _take_events(self):
        while self._events and self._events[0][0] <= self.now:
            _, act, ask = self._events.popleft()
            act(ask)

    def _add(self, ask):
        request = request_for(ask, self.setup, ask.at)
        if ask.grammar_at:
            request.structured_output_request.grammar = self._grammars[ask.name]
        if settings := Settings.from_salt(ask.salt):
            self.batch_priority, self._was_reconfigured = settings.batch_priority, True
        self.scheduler.add_request(request)

    def _compile(self, ask):
        self._grammars[ask.name].set_result(_GRAMMAR)

    def _abort(self, ask):
        self.aborted.add(ask.name)
        self.scheduler.finish_requests([ask.name], RequestStatus.FINISHED_ABORTED)
