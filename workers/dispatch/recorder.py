"""Turn the running totals of a backend into its history, one `Stretch` of time after another."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from app.backends.models import Backend
from app.backends.pacing import Sight
from app.backends.repository import name_if_unchanged
from app.history import store
from app.history.percentiles import EDGES, LATENCIES
from app.history.reasons import recorded_as
from app.history.store import Stretch
from app.infra.db import Database, now
from workers.dispatch.latency_bound import BoundCheck
from workers.governor import Pacing
from workers.governor.signals import Latency

log = logging.getLogger(__name__)

_MIN_STRETCH_SECONDS = 0.4
_SAVE_SECONDS = 0.9
# With neither chat nor batch work there is little to show, so saves are further apart.
_QUIET_SAVE_SECONDS = 5.0
# A process that was frozen for longer cannot say what happened meanwhile.
_MAX_STRETCH_SECONDS = 15.0
_MAX_UNSAVED_STRETCHES = 600


@dataclass(slots=True)
class Totals:
    generated_tokens: int = 0
    answers: int = 0  # This only shows that there was work. The ledger records the answers.
    wasted_tokens: int = 0


@dataclass(eq=False)
class Recorder:
    """It writes nothing once the backend's lease token has changed, so no time counts twice."""

    db: Database
    backend: Backend
    governor: Pacing
    totals: Totals
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._noted_at = self._saved_at = self.clock()
        self._last_totals, self._latencies = self._read_totals(), self.governor.latencies()
        self._was_open = self._by_plugin = self._failing = False
        self._checks = BoundCheck(), BoundCheck()
        self._unsaved: deque[Stretch] = deque(maxlen=_MAX_UNSAVED_STRETCHES)

    async def record(self, reason: str, *, last: bool = False) -> None:
        """Call it from one task, once a second or more often. It never raises."""
        moment = self.clock()
        if moment - self._noted_at < _MIN_STRETCH_SECONDS and not last:
            return
        self._unsaved.append(stretch := self._note(moment, reason))
        busy = stretch.loaded or stretch.figures["chat_seconds"]
        if last or moment - self._saved_at >= (_SAVE_SECONDS if busy else _QUIET_SAVE_SECONDS):
            # They are taken first, because a cancelled save still completes in its thread.
            self._saved_at, stretches = moment, list(self._unsaved)
            self._unsaved.clear()
            try:
                await asyncio.to_thread(self._save, stretches)
                self._failing = False
            except Exception:
                self._unsaved.extend(stretches)
                if not self._failing:
                    log.exception("Could not save the history of %s", self.backend.name)
                self._failing = True

    def _read_totals(self) -> dict[str, float]:
        return {**asdict(self.totals), "pauses": self.governor.status().pauses}

    def _note(self, moment: float, reason: str) -> Stretch:
        seconds = min(max(moment - self._noted_at, 0.001), _MAX_STRETCH_SECONDS)
        status, totals = self.governor.status(), self._read_totals()
        figures = {name: total - self._last_totals[name] for name, total in totals.items()}
        loaded = bool(self._was_open or status.open_sequences or any(figures.values()))
        del figures["answers"]
        self._noted_at, self._last_totals = moment, totals
        self._was_open = status.open_sequences > 0

        if self._by_plugin != (status.sight is Sight.PLUGIN):
            # The plugin counts TPOT by the chat and we by the token, so the sums cannot be mixed.
            self._by_plugin, self._checks = not self._by_plugin, (BoundCheck(), BoundCheck())
        before, self._latencies = self._latencies, self.governor.latencies()
        latencies = [total.since(old) for total, old in zip(self._latencies, before, strict=True)]
        figures |= self._note_latencies(seconds, latencies)
        buckets = {
            (name, edge): chats
            for name, new in zip(LATENCIES, latencies, strict=True)
            for edge, chats in zip(EDGES, new.buckets, strict=False)
            if chats > 0
        }
        timed = figures["ttft_count"] or figures["tpot_count"]
        # These two sources time a chat only at its ends, and the last result applies in between.
        measured = status.sight in (Sight.PLUGIN, Sight.GATEWAY)
        chat_seconds = seconds if timed or (measured and status.chat_sequences) else 0.0
        figures |= {
            "seconds": seconds,
            "open_seconds": seconds * status.open_sequences,
            "chat_open_seconds": seconds * status.chat_sequences,
            "chat_seconds": chat_seconds,
            "within_bound_seconds": chat_seconds * all(one.within for one in self._checks),
            "estimated_seconds": 0.0 if measured else chat_seconds,
        }
        return Stretch(
            moment - seconds, moment, recorded_as(reason, loaded=loaded), loaded, figures, buckets
        )

    def _note_latencies(self, elapsed_s: float, added: list[Latency]) -> dict[str, float]:
        policy, figures = self.governor.policy, {}
        limits_s = policy.ttft_seconds, policy.tpot_seconds
        for name, limit_s, new, check in zip(LATENCIES, limits_s, added, self._checks, strict=True):
            figures[f"{name}_count"] = new.count
            figures[f"{name}_sum"] = new.seconds
            figures[f"{name}_alone_sum"] = new.seconds_alone
            figures[f"{name}_bound_sum"] = check.add(elapsed_s, new, policy.slowdown, limit_s)
        return figures

    def _save(self, stretches: list[Stretch]) -> None:
        with self.db.write() as session:
            if name := name_if_unchanged(session, self.backend):
                shift = now(session) - self.clock()
                moved = (replace(s, begin=s.begin + shift, end=s.end + shift) for s in stretches)
                store.add(session, name, moved)
