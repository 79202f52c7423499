"""Send control requests through the governor, or it would take them for chat."""

import asyncio
from dataclasses import dataclass, field

from workers.dispatch.queues import ClaimedRequest
from workers.dispatch.stage import Stage
from workers.engines.vllm import control
from workers.engines.vllm.failures import Failure, FailureKind
from workers.governor.work import Action, Close, Ending, Work


@dataclass(slots=True)
class _Control:
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    timeout: asyncio.Timeout | None = None


@dataclass(eq=False, kw_only=True)
class Controls(Stage):
    by_work: dict[Work, _Control] = field(default_factory=dict)

    async def send(self, like: ClaimedRequest) -> None:
        """Send a known-good request with the same model, route and priority. Raise its failure."""
        assert like.call
        work = Work(control.PROMPT_TOKENS, max_tokens=1, adapter=like.call.work.adapter)
        work.priority, work.precedence = like.call.work.priority, like.call.work.precedence
        own = self.by_work[work] = _Control()
        ending = Ending.DROPPED
        try:
            self.on_change()
            await own.admitted.wait()
            async with self.clock.timeout(self.monitor.hang_timeout_s) as own.timeout:
                path, model = like.call.path, like.call.body["model"]
                priority = self.monitor.priority(self.backlog.priority_of(like))
                await control.send_control(self.monitor.client, path, model, priority)
            ending = Ending.DONE
            self.monitor.clear_hang(reset_timeout=False)
        except Failure as failure:
            ending = Ending.OVERLOADED if failure.overloaded else Ending.DROPPED
            raise
        except TimeoutError:
            self.monitor.note_hang()
            raise Failure(
                FailureKind.INTERRUPTED, "The backend did not answer a control request."
            ) from None
        finally:
            if self.by_work.pop(work, None) and own.admitted.is_set():
                self.governor.ended(self.clock.now(), work, ending)

    def waiting(self) -> list[Work]:
        unsent = (work for work, own in self.by_work.items() if not own.admitted.is_set())
        return [work for work in unsent if not self.governor.chat_keeps_out(work.adapter)]

    def obey(self, action: Action) -> None:
        if isinstance(action, Close):
            # It is only one token long, so it runs on, and the governor hears no more of it.
            del self.by_work[action.work]
        else:
            self.by_work[action.work].admitted.set()

    def restart_timeouts(self, withheld: list[Work]) -> None:
        """A request that the plugin keeps out of its steps is no sign of a hang."""
        for work, own in self.by_work.items():
            if own.timeout and work in withheld:
                self.clock.restart(own.timeout, self.monitor.hang_timeout_s)
