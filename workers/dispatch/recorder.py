"""Turns the running totals of whoever watches a backend into history."""

import asyncio
import logging
import time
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
from workers.dispatch.verdict import Verdict, bound_sum
from workers.governor import Pacing
from workers.governor.signals import Latency

log = logging.getLogger(__name__)

_SHORTEST_STRETCH = 0.4
_SAVE_SECONDS = 0.9
# With neither chat nor batch work there is nothing to watch, and a commit is not free.
_QUIET_SAVE_SECONDS = 5.0
# A process that was frozen for longer cannot say what happened meanwhile.
_LONGEST_STRETCH = 15.0
_MOST_UNSAVED = 600


@dataclass(slots=True)
class Output:
    """What one dispatcher's turn has made so far."""

    generated_tokens: int = 0
    answers: int = 0
    """Only a sign of work. The ledger records answers and their tokens, as it saves them."""
    wasted_tokens: int = 0


class Recorder:
    """Writes nothing once the backend's lease token has changed, so no time counts twice."""

    def __init__(
        self,
        db: Database,
        backend: Backend,
        governor: Pacing,
        output: Output | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._db, self._backend, self._governor = db, backend, governor
        self._output, self._clock = output or Output(), clock
        self._noted_at = self._saved_at = clock()
        self._totals, self._latencies = self._read_totals(), governor.latencies()
        self._was_open = self._by_plugin = self._failing = False
        self._verdicts = Verdict(), Verdict()
        self._unsaved: deque[Stretch] = deque(maxlen=_MOST_UNSAVED)

    async def record(self, reason: str, *, last: bool = False) -> None:
        """Call it from one task, once a second or more often. It never raises."""
        moment = self._clock()
        if moment - self._noted_at < _SHORTEST_STRETCH and not last:
            return
        self._unsaved.append(stretch := self._note(moment, reason))
        busy = stretch.loaded or stretch.figures["chat_seconds"]
        if last or moment - self._saved_at >= (_SAVE_SECONDS if busy else _QUIET_SAVE_SECONDS):
            # Taken first: a save that is cancelled still ends, and must not be repeated.
            self._saved_at, stretches = moment, list(self._unsaved)
            self._unsaved.clear()
            try:
                await asyncio.to_thread(self._save, stretches)
                self._failing = False
            except Exception:
                self._unsaved.extend(stretches)
                if not self._failing:
                    log.exception("Could not save the history of %s", self._backend.name)
                self._failing = True

    def _read_totals(self) -> dict[str, float]:
        return {**asdict(self._output), "pauses": self._governor.status().pauses}

    def _note(self, moment: float, reason: str) -> Stretch:
        seconds = min(max(moment - self._noted_at, 0.001), _LONGEST_STRETCH)
        status, totals = self._governor.status(), self._read_totals()
        figures = {name: total - self._totals[name] for name, total in totals.items()}
        loaded = bool(self._was_open or status.open_sequences or any(figures.values()))
        del figures["answers"]
        self._noted_at, self._totals, self._was_open = moment, totals, status.open_sequences > 0

        if self._by_plugin != (status.sight is Sight.PLUGIN):
            # The plugin counts TPOT by the chat, so a memory that counts tokens would drown it.
            self._by_plugin, self._verdicts = not self._by_plugin, (Verdict(), Verdict())
        before, self._latencies = self._latencies, self._governor.latencies()
        latencies = [total.since(old) for total, old in zip(self._latencies, before, strict=True)]
        figures |= self._note_latencies(seconds, latencies)
        buckets = {
            (name, edge): chats
            for name, new in zip(LATENCIES, latencies, strict=True)
            for edge, chats in zip(EDGES, new.buckets, strict=False)
            if chats > 0
        }
        timed = figures["ttft_count"] or figures["tpot_count"]
        # These two time a chat at its two ends only, and the verdict stands in between.
        measured = status.sight in (Sight.PLUGIN, Sight.GATEWAY)
        chat_seconds = seconds if timed or (measured and status.chat_sequences) else 0.0
        figures |= {
            "seconds": seconds,
            "open_seconds": seconds * status.open_sequences,
            "chat_open_seconds": seconds * status.chat_sequences,
            "chat_seconds": chat_seconds,
            "within_bound_seconds": chat_seconds * all(one.within for one in self._verdicts),
            "estimated_seconds": 0.0 if measured else chat_seconds,
        }
        return Stretch(
            moment - seconds, moment, recorded_as(reason, loaded=loaded), loaded, figures, buckets
        )

    def _note_latencies(self, elapsed: float, latencies: list[Latency]) -> dict[str, float]:
        policy, figures = self._governor.policy, {}
        for name, absolute, new, verdict in zip(
            LATENCIES,
            (policy.ttft_seconds, policy.tpot_seconds),
            latencies,
            self._verdicts,
            strict=True,
        ):
            bound = bound_sum(new, policy.slowdown, absolute)
            verdict.add(elapsed, new.seconds, bound)
            figures[f"{name}_count"] = new.count
            figures[f"{name}_sum"] = new.seconds
            figures[f"{name}_alone_sum"] = new.seconds_alone
            figures[f"{name}_bound_sum"] = bound
        return figures

    def _save(self, stretches: list[Stretch]) -> None:
        with self._db.write() as session:
            if name := name_if_unchanged(session, self._backend):
                shift = now(session) - self._clock()
                moved = (replace(s, begin=s.begin + shift, end=s.end + shift) for s in stretches)
                store.add(session, name, moved)
