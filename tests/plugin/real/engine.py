"""Step a scheduler as vLLM's engine does, on a clock of our own, and check every step."""

from collections import defaultdict, deque
from concurrent.futures import Future
from types import SimpleNamespace

from vllm.v1.request import RequestStatus

from slackwater_vllm.engine.full import FullSelector
from slackwater_vllm.settings import PluginSettings
from tests.plugin.real.api_server import ApiServer
from tests.plugin.real.building import build, config_for, request_for
from tests.plugin.real.runner import Runner, answer_to

_GRAMMAR = SimpleNamespace(validate_tokens=lambda tokens: tokens)
_RUNNING, _LOADING = RequestStatus.RUNNING, RequestStatus.WAITING_FOR_REMOTE_KVS
_MOST_STEPS = 8000
# With admission only, blocks may come free late, and a KV load has to run before it can go.
_MOST_STEPS_BEHIND_BATCH = 4


class Engine:
    def __init__(self, setup, asks, pauses=(), stock=False, config=None):
        """A pause has its time, vLLM's state, and how long it lasts once the engine is idle."""
        self.setup, self.asks, self.now = setup, {ask.name: ask for ask in asks}, 0.0
        self.scheduler = build(setup, stock, config)
        self.api = ApiServer(config_for(setup), stock)
        if self.paces:
            self.scheduler.tracker.set_clocks(lambda: self.now, lambda: self.now)
        if setup.connector:
            self.scheduler.connector.offloaded = {ask.name: ask.offloaded for ask in asks}
        self.batch_priority = PluginSettings().batch_priority
        self.steps, self.stats = [], []
        self.answers, self.ended, self.aborted = defaultdict(list), set(), set()
        self.token_times = defaultdict(list)
        self.in_flight = deque()
        self._runner, self._busy_until = Runner(setup, asks, self._is_cut_by_plugin), 0.0
        self._pause_seconds, self._steps_behind_batch = None, 0
        self._grammars = defaultdict(Future)
        events = [(ask.at, self._add, ask) for ask in asks]
        events += [(ask.grammar_at, self._compile, ask) for ask in asks if ask.grammar_at]
        events += [(ask.abort_at, self._abort, ask) for ask in asks if ask.abort_at]
        events += [(at, self._pause, pause) for at, *pause in pauses]
        self._events = deque(sorted(events, key=lambda event: event[0]))

    @property
    def paces(self):
        return getattr(self.scheduler, "tracker", None) is not None

    @property
    def in_full(self):
        return self.paces and isinstance(self.scheduler.selector, FullSelector)

    def run(self, most_steps=_MOST_STEPS):
        """Until every request has its whole answer, and nothing is left behind."""
        scheduler = self.scheduler
        while self._events or self.in_flight or scheduler.has_requests() or self._is_paused:
            assert len(self.steps) < most_steps, f"starved: {list(scheduler.requests)}"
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
            assert not scheduler.tracker.batch_queued_tokens
        return self

    def step(self):
        scheduler, executed, collects = self.scheduler, False, True
        if not (self.in_flight or scheduler.has_requests()):
            if self._is_paused:
                self._resume()
            else:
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
            until_event = self._events[0][0] - self.now if self._events else 0.2
            self.now += 0.001 + max(min(self.now - self._busy_until, until_event, 0.2), 0.0)

    def is_batch(self, name):
        return self.asks[name].priority >= self.batch_priority

    @property
    def _is_paused(self):
        return self._pause_seconds is not None

    def _is_cut_by_plugin(self, name):
        return self.in_full and self.is_batch(name)

    def _schedule(self):
        output = self.scheduler.schedule()
        self.steps.append(output)
        if self.paces and not self._is_paused:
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
            for produced in outputs.outputs:
                assert produced.request_id not in self.ended
                self.answers[produced.request_id] += produced.new_token_ids
                self.token_times[produced.request_id].append(self.now)
                self.api.answered(produced.request_id, produced.finished)
                if produced.finished:
                    self.ended.add(produced.request_id)
            if stats := outputs.scheduler_stats:
                self.stats.append(stats)
                self.api.record(stats)
                if self.paces and not self._is_paused:
                    self._check_batch_is_no_queue(stats)
        self.api.stepped()

    def _check_batch_is_no_queue(self, stats):
        """Autoscalers go by the stats, and the balancer of data-parallel ranks by the counts."""
        waiting = stats.num_waiting_reqs + getattr(stats, "num_skipped_waiting_reqs", 0)
        assert waiting == self.scheduler.get_request_counts()[1]
        # This runs at every step for hundreds of held requests, so the quickest tests come first.
        loading = sum(
            self.is_batch(name) and not request.is_finished()
            for name, request in self.scheduler.requests.items()
            if request.status is _LOADING
            or (request.num_computed_tokens > 0 and request.status is not _RUNNING)
        )
        assert waiting == len(self._waiting_chats()) + loading

    def _waiting_chats(self):
        return [
            request
            for request in self.scheduler.requests.values()
            if request.priority < self.batch_priority
            and request.status is not _RUNNING
            and not request.is_finished()
        ]

    def _check_chat_comes_first(self, output):
        behind, self._steps_behind_batch = self._steps_behind_batch, 0
        if not any(self.is_batch(request.request_id) for request in self.scheduler.running):
            return
        assert all(map(self.is_batch, output.preempted_req_ids)), "a chat was preempted"
        ready = [
            request for request in self._waiting_chats() if "WAITING_FOR" not in request.status.name
        ]
        if ready and self.in_full:
            assert not any(map(self.is_batch, output.num_scheduled_tokens)), "a chat was passed"
        if ready and not any(self._waits_for_chat(chat, output) for chat in ready):
            self._steps_behind_batch = behind + 1
            most = 0 if self.in_full else _MOST_STEPS_BEHIND_BATCH
            assert self._steps_behind_batch <= most, "a chat waits for batch work"

    def _waits_for_chat(self, chat, output):
        setup, ask = self.setup, self.asks[chat.request_id]
        least = 1 + setup.drafts if setup.chunked else chat.num_tokens
        others = [
            request for request in self.scheduler.running if not self.is_batch(request.request_id)
        ]
        # Some releases count the adapters of the running requests, and some those in the step.
        in_step = [
            request for request in others if request.request_id in output.num_scheduled_tokens
        ]
        counts = [{self.asks[r.request_id].adapter for r in rs} - {0} for rs in (others, in_step)]
        if "recurrent" in setup.groups or ask.images:
            least = max(least, 16, *(length for _, length in ask.images))
        tokens = output.num_scheduled_tokens
        return (
            sum(tokens[name] for name in tokens if not self.is_batch(name)) + least > setup.tokens
            or (ask.adapter and any(len(used | {ask.adapter}) > setup.adapters for used in counts))
            or (ask.images and any(request.has_encoder_inputs for request in others))
            or getattr(chat, "num_stale_output_tokens", 0)
        )

    def _take_events(self):
        while self._events and self._events[0][0] <= self.now:
            _, act, ask = self._events.popleft()
            act(ask)

    def _add(self, ask):
        if not self.api.admits(ask, self.is_batch):
            self.aborted.add(ask.name)
            return
        request = request_for(ask, self.setup, ask.at)
        if ask.grammar_at:
            request.structured_output_request.grammar = self._grammars[ask.name]
        if ask.settings:
            self.batch_priority = ask.settings.batch_priority
        self.scheduler.add_request(request)

    def _pause(self, pause):
        state, self._pause_seconds = pause
        self.scheduler.set_pause_state(type(self.scheduler.pause_state)[state])

    def _resume(self):
        state = self.scheduler.pause_state
        assert state.name == "PAUSED_ALL" or not self.scheduler.running
        self.now += self._pause_seconds
        self._pause_seconds = None
        self.scheduler.set_pause_state(type(state).UNPAUSED)

    def _compile(self, ask):
        self._grammars[ask.name].set_result(_GRAMMAR)

    def _abort(self, ask):
        self.aborted.add(ask.name)
        self.api.answered(ask.name, finished=True)
        self.scheduler.finish_requests([ask.name], RequestStatus.FINISHED_ABORTED)
