"""Each second, renew the backend's lease, and save its status and its history."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from app.backends.status import BackendStatus
from app.contract.live import live_contract
from app.contract.measurements import record_measurement
from app.forecast.repository import debts_on, save_debts
from app.infra.services import Services
from app.ledger import leases
from app.ledger.leases import Lease, LeaseLost
from workers.dispatch.recorder import Recorder
from workers.dispatch.stage import Stage

log = logging.getLogger(__name__)

# Requests are closed with this fraction of the lease to spare, before a successor can start.
_LEASE_MARGIN = 0.2


@dataclass(eq=False, kw_only=True)
class Heartbeat(Stage):
    services: Services
    lease: Lease
    renewed_at: float
    recorder: Recorder
    status: Callable[[], BackendStatus]

    def __post_init__(self) -> None:
        with self.services.db.read() as session:
            self._saved_debts = debts_on(session, [self.lease.backend])
        self.backlog.debts.tokens.update(self._saved_debts)

    @property
    def holds_lease(self) -> bool:
        return self.clock.now() - self.renewed_at < self.timing.lease_s * (1 - _LEASE_MARGIN)

    async def keep_lease(self) -> None:
        db, totals = self.services.db, self.recorder.totals
        while True:
            began_at, tokens_before = self.clock.now(), totals.output_tokens
            await self.clock.sleep(self.timing.renewal_interval_s)
            now, tokens = self.clock.now(), totals.output_tokens - tokens_before
            try:
                await asyncio.to_thread(
                    leases.renew,
                    db,
                    self.lease,
                    status=self.status(),
                    models=self.monitor.models,
                    learned=self.governor.learned(),
                    seconds=self.timing.lease_s,
                )
                self.renewed_at = now
                if (debts := dict(self.backlog.debts.tokens)) != self._saved_debts:
                    await asyncio.to_thread(save_debts, db, self.lease, debts)
                    self._saved_debts = debts
                # Flex callers may leave the engine idle, which says nothing about the contract.
                has_batches = any(not queue.batch.flex for queue in self.backlog.queues.values())
                if not (has_batches and self.monitor.usable):
                    continue
                if figures := self.recorder.contract_figures(tokens / (now - began_at)):
                    await asyncio.to_thread(self._measure, now - began_at, figures)
            except LeaseLost:
                raise
            except Exception:
                log.exception("Could not save the state of %s", self.lease.backend.name)

    async def keep_history(self) -> None:
        while True:
            await self.clock.sleep(self.timing.renewal_interval_s)
            status = self.status()
            await self.recorder.record(status.reason, is_up=status.reachable)

    async def release_lease(self) -> None:
        db, status, learned = self.services.db, self.status(), self.governor.learned()
        await self.recorder.record(status.reason, last=True)
        await asyncio.to_thread(leases.release, db, self.lease, status=status, learned=learned)

    def _measure(self, seconds: float, figures: dict[str, float | None]) -> None:
        with self.services.db.write() as session:
            version, name = live_contract(self.services).version, self.lease.backend.name
            record_measurement(session, version, name, seconds, figures)
