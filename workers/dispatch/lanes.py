"""Block each lane (a batch's requests for one model) that has to wait, so it delays no other."""

from dataclasses import dataclass

from workers.dispatch.attribution import Attribution
from workers.dispatch.backlog import Backlog
from workers.dispatch.monitor import Monitor
from workers.dispatch.wait_reasons import NO_ADAPTER_SLOT, WaitReason
from workers.pacing import Pacing


@dataclass(eq=False)
class Lanes:
    governor: Pacing
    backlog: Backlog
    attribution: Attribution
    monitor: Monitor

    def update(self, now: float) -> None:
        for queue in self.backlog.queues.values():
            queue.blocked_lanes = {
                lane
                for lane, model in queue.batch.lanes.items()
                if self.governor.chat_keeps_out(self.monitor.adapter(model))
                or self.attribution.blocks(now, queue, lane)
            }

    def wait_reasons(self, now: float) -> dict[str, WaitReason]:
        """Say why each batch has nothing open, where one of its models is the cause."""
        found = {}
        for queue in self.backlog.queues.values():
            for lane, model in () if queue.open else queue.batch.lanes.items():
                if self.governor.chat_keeps_out(self.monitor.adapter(model)):
                    found[queue.batch.id] = NO_ADAPTER_SLOT
                elif reason := self.attribution.wait_reason(now, queue, lane):
                    found[queue.batch.id] = reason
        return found
