"""Offer the requests that are ready to the governor, and start or close what it says."""

from collections.abc import Iterator
from dataclasses import dataclass

from workers.dispatch.backlog import Backlog
from workers.dispatch.open_requests import OpenRequests
from workers.dispatch.own_requests import OwnRequests
from workers.dispatch.proof import ProofLoad
from workers.dispatch.queues import ClaimedRequest
from workers.governor.work import Close, Work
from workers.pacing import Pacing

# All open requests may be answered at once, and one answer with many embeddings takes megabytes.
_MAX_AWAITED_BYTES = 8 * 1024**2


@dataclass(eq=False)
class Sender:
    governor: Pacing
    backlog: Backlog
    open_requests: OpenRequests
    own_requests: OwnRequests
    proof: ProofLoad
    _by_plugin: bool = False

    def step(self, now: float, may_start: bool) -> None:
        self.governor.check(now)
        if self._by_plugin != self.governor.by_plugin:
            # A request is prepared for an engine either with the plugin or without it.
            self._by_plugin = self.governor.by_plugin
            self.open_requests.withdraw_all()
        offered: dict[Work, ClaimedRequest] = {}

        def waiting() -> Iterator[Work]:
            if may_start:
                yield from self.own_requests.waiting()
                for request in self.backlog.ready(now):
                    awaited = len(self.open_requests.by_work) + len(offered)
                    if awaited * self.open_requests.answer_bytes > _MAX_AWAITED_BYTES:
                        return
                    assert request.call
                    offered[request.call.work] = request
                    yield request.call.work
                yield from self.proof.waiting(now)

        for action in self.governor.decide(now, waiting()):
            if action.work in self.own_requests.by_work:
                self.own_requests.obey(action)
            elif action.work in self.proof.by_work:
                self.proof.obey(action)
            elif isinstance(action, Close):
                offered[action.work] = self.open_requests.close(now, action.work)
            else:
                self.open_requests.start(now, offered[action.work], action.work)
