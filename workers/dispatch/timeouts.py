"""Close the requests that have taken too long, and all of them when the engine hangs."""

from dataclasses import dataclass

from app.ledger.outcomes import Unanswered
from app.ledger.suspects import Incident
from workers.dispatch.attribution import Attribution
from workers.dispatch.controls import Controls
from workers.dispatch.open_requests import OpenRequest, OpenRequests
from workers.dispatch.outbox import Outbox
from workers.dispatch.stage import Stage
from workers.engines.vllm.failures import Failure, FailureKind


@dataclass(eq=False, kw_only=True)
class Timeouts(Stage):
    outbox: Outbox
    open_requests: OpenRequests
    attribution: Attribution
    controls: Controls
    enforced_at: float = 0.0

    def enforce(self, now: float) -> None:
        """Time in which the plugin withholds a request counts towards none of its timeouts."""
        if now - self.enforced_at <= self.timing.refresh_interval_s:
            return
        by_work, withheld = self.open_requests.by_work, self.governor.withheld()
        self.controls.restart_timeouts(withheld)
        for work in withheld:
            if sent := by_work.get(work):
                sent.withheld_s += now - max(self.enforced_at, sent.opened_at)
        self.enforced_at = now
        silent_s = now - max(self.open_requests.heard_at, self.monitor.moved_at)
        if by_work and silent_s > self.monitor.hang_timeout_s:
            self.monitor.note_hang()
            for sent in list(by_work.values()):
                self.open_requests.abort(now, sent)
                self.outbox.give_back(sent.request, incident=self._incident_of_hang(sent))
        for sent in list(by_work.values()):
            request, silence_s = sent.request, self.timing.reply_timeout_s
            limit_s = self.backlog.class_of(request.queue).limits.timeout_seconds
            if limit_s and request.open_s + sent.open_s(now) > limit_s:
                self.open_requests.abort(now, sent)
                message = f"The request was open for longer than its class's {limit_s:g} s."
                self.outbox.finish(request, Unanswered("request_timeout", message))
            elif sent.open_s(now) > silence_s:
                self.open_requests.abort(now, sent)
                failure = Failure(
                    FailureKind.FAULT, f"The backend did not answer in {silence_s:g} s."
                )
                self.attribution.failed(now, request, failure, alive_at=now)

    def _incident_of_hang(self, sent: OpenRequest) -> Incident | None:
        if self.monitor.outage and self.monitor.crashed_at > sent.opened_at:
            # A machine that dies closes no connections, so its crash looks like a hang.
            return Incident.CRASH
        # Without metrics a hang is only a guess, which makes no suspects.
        return Incident.UNCLEAR if self.monitor.sample else None
