"""Say why a backend, and each batch on it, is not going faster."""

import logging
from dataclasses import asdict, dataclass, field
from math import inf

from app.backends.engines import OTHER
from app.backends.pacing import EXPLANATIONS, SIGHT_WARNINGS, Reason, Sight
from app.backends.status import BackendStatus
from app.ledger.ledger import ALL_CLAIMED
from workers.dispatch.attribution import Attribution
from workers.dispatch.backlog import Backlog
from workers.dispatch.claiming import Claimer
from workers.dispatch.monitor import Monitor
from workers.dispatch.outbox import Outbox
from workers.dispatch.proof import ProofLoad
from workers.dispatch.stage import Stage
from workers.dispatch.wait_reasons import HUNG, WaitReason

log = logging.getLogger(__name__)

_PRIORITY_IGNORED = (
    "the backend is declared to schedule by arrival, so it ignores `priority`: "
    "start vLLM with --scheduling-policy priority"
)
_PRIORITY_UNKNOWN = (
    "the backend is not known to be vLLM, so the priority of requests is only in a header: "
    "if it is, declare `engine: vllm` in the contract"
)
# A batch that waits for one of these explains why the backend has room to spare.
_REASONS_FOR_ROOM = {"class_ceiling", "retrying", "input_unreadable"}
_UNREADABLE = ("input_unreadable", "waiting for the file store, which failed to give its requests")


@dataclass(eq=False, kw_only=True)
class StatusReporter(Stage):
    claimer: Claimer
    attribution: Attribution
    outbox: Outbox
    proof: ProofLoad
    _warned: set[str] = field(default_factory=set)

    def status(self) -> BackendStatus:
        now, queues = self.clock.now(), self.backlog.queues
        blocked = {key: self.attribution.wait_reason(now, queue) for key, queue in queues.items()}
        reasons = _batch_reasons(self.backlog, now, self.governor.status().reason is Reason.NO_WORK)
        reasons |= {key: reason for key, reason in blocked.items() if reason}
        # A reason that every batch has in common is shown as the backend's own.
        distinct = set(blocked.values())
        status = describe(
            self.monitor,
            short_of_requests=bool(self.backlog.first_unready) or self.outbox.full,
            wait_reason=distinct.pop() if len(distinct) == 1 else None,
            batch_reasons=reasons | dict.fromkeys(self.claimer.unreadable, _UNREADABLE),
        )
        status.warnings.extend(filter(None, [self.proof.warning]))
        for warning in set(status.warnings) - self._warned:
            log.warning("%s: %s", self.monitor.backend.name, warning)
            self._warned.add(warning)
        return status


def describe(
    monitor: Monitor,
    *,
    short_of_requests: bool = False,
    wait_reason: WaitReason | None = None,
    batch_reasons: dict[str, tuple[str, str]] | None = None,
) -> BackendStatus:
    wait_reason = monitor.outage or (HUNG if monitor.hung else wait_reason)
    governor, pacing = monitor.governor, monitor.governor.status()
    supplying = short_of_requests and pacing.reason is Reason.NO_WORK
    reason = Reason.SUPPLYING if supplying else pacing.reason
    said = wait_reason or WaitReason(reason.value, EXPLANATIONS[reason])
    if said.code == Reason.NO_WORK:
        causes = (WaitReason(*cause) for cause in (batch_reasons or {}).values())
        said = next((cause for cause in causes if cause.code in _REASONS_FOR_ROOM), said)
    declared = monitor.contract.declaration(monitor.backend.name)
    warnings = [governor.warning] if governor.warning and not monitor.outage else []
    if pacing.sight in SIGHT_WARNINGS and not (monitor.outage or declared.open_requests):
        warnings.append(SIGHT_WARNINGS[pacing.sight])
    if monitor.engine is OTHER and monitor.models and declared.engine != OTHER.name:
        warnings.append(_PRIORITY_UNKNOWN)
    elif declared.scheduling_policy == "fcfs" and pacing.sight is not Sight.PLUGIN:
        # The plugin puts batch work behind chat, whatever vLLM was started with.
        warnings.append(_PRIORITY_IGNORED)
    return BackendStatus(
        reachable=monitor.outage is None,
        reason=said.code,
        message=said.message,
        warnings=warnings,
        batch_reasons={} if wait_reason else batch_reasons or {},
        figures={name: value for name, value in asdict(pacing).items() if name != "reason"},
    )


def _batch_reasons(backlog: Backlog, now: float, has_room: bool) -> dict[str, tuple[str, str]]:
    """Explain the batches that wait for something other than the governor."""
    queues = backlog.queues.values()
    running = {q.batch.queue_class: backlog.class_of(q).priority for q in queues if q.open}
    full = {name for name in running if backlog.room(name) <= 0}
    reasons, is_lending = {}, any(queue.open and queue.batch.urgent for queue in queues)
    for queue in queues:
        name, eligible = queue.batch.queue_class, any(True for _ in queue.upcoming(now))
        has_waiting = queue.waiting or queue.retries_due_at
        if eligible and name in full:
            reason = "class_ceiling", f"the class {name} has as many requests open as it may"
        elif has_room and queue.drained and queue.count_elsewhere > 0 and not has_waiting:
            reason = ALL_CLAIMED, "all that is left of it is under way"
        elif queue.open or queue.blocked_lanes:
            continue
        elif not eligible and has_waiting:
            reason = "retrying", "waiting to retry requests that the backend did not answer"
        elif eligible and min(running.values(), default=inf) < backlog.class_of(queue).priority:
            reason = "more_urgent_work", "giving way to a more urgent class"
        elif eligible and is_lending and not queue.batch.urgent:
            reason = "lending", "lending its share to a batch that would be late, for now"
        elif eligible and name in running:
            reason = "awaiting_turn", "waiting for its turn among the batches of its class"
        else:
            continue
        reasons[queue.batch.id] = reason
    return reasons
