"""Turn the running totals of a backend into its history, one `Stretch` of time after another."""

import asyncio
import logging
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace

from app.backends.models import Backend
from app.backends.pacing import SIGHT_WARNINGS, Reason
from app.backends.repository import name_if_unchanged
from app.contract.measurements import HARVEST, SLOWDOWN, TPOT, TTFT
from app.experiment import store as experiment
from app.experiment.blocks import Block
from app.history import store
from app.history.percentiles import EDGES
from app.history.reading import Sums
from app.history.reasons import recorded_as
from app.history.store import Stretch
from app.infra.db import Database, now
from workers.experiment import Switchback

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
    """These only show that there was work. The ledger records the answers."""

    answers: int = 0
    output_tokens: int = 0


@dataclass(eq=False)
class Recorder:
    """It writes nothing once the backend's lease token has changed, so no time counts twice."""

    db: Database
    backend: Backend
    governor: Switchback
    totals: Totals
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._noted_at = self._saved_at = self.clock()
        self._last_totals = self._read_totals()
        self._latest: Mapping[str, float] = {}  # These are the figures of the last stretch.
        self._was_open = self._failing = False
        self._unsaved: deque[Stretch] = deque(maxlen=_MAX_UNSAVED_STRETCHES)

    async def record(self, reason: str, *, is_up: bool = True, last: bool = False) -> None:
        """Call it from one task, once a second or more often. It never raises."""
        moment = self.clock()
        if moment - self._noted_at < _MIN_STRETCH_SECONDS and not last:
            return
        self._unsaved.append(stretch := self._note(moment, reason, is_up))
        busy = stretch.loaded or stretch.figures["chat_seconds"]
        if last or moment - self._saved_at >= (_SAVE_SECONDS if busy else _QUIET_SAVE_SECONDS):
            # They are taken first, because a cancelled save still completes in its thread.
            self._saved_at, stretches = moment, list(self._unsaved)
            self._unsaved.clear()
            blocks, self.governor.finished = self.governor.finished, []
            try:
                await asyncio.to_thread(self._save, stretches, blocks)
                self._failing = False
            except Exception:
                self._unsaved.extend(stretches)
                self.governor.finished += blocks
                if not self._failing:
                    log.exception("Could not save the history of %s", self.backend.name)
                self._failing = True

    def contract_figures(self, tokens_per_second: float) -> dict[str, float | None]:
        """What each version of the contract is compared with the one before by."""
        if self.governor.status().reason is Reason.CONTROL_WINDOW:
            # It would look like a loss of harvest, and would hide harm to chat.
            return {}
        latest, found = Sums(self._latest), self.governor.allowance.slowdown
        medians = [median.ratio for median in (found.ttft_p50, found.tpot_p50) if median]
        return {
            HARVEST: tokens_per_second,
            TTFT: latest.ratio("ttft_sum", "ttft_count"),
            TPOT: latest.ratio("tpot_sum", "tpot_count"),
            SLOWDOWN: max(medians, default=None),
        }

    def _read_totals(self) -> dict[str, float]:
        return {**asdict(self.totals), "pauses": self.governor.status().pauses}

    def _note(self, moment: float, reason: str, is_up: bool) -> Stretch:
        seconds = min(max(moment - self._noted_at, 0.001), _MAX_STRETCH_SECONDS)
        status, totals = self.governor.status(), self._read_totals()
        figures = {name: total - self._last_totals[name] for name, total in totals.items()}
        loaded = bool(self._was_open or status.open_sequences or any(figures.values()))
        del figures["answers"], figures["output_tokens"]
        self._noted_at, self._last_totals = moment, totals
        self._was_open = status.open_sequences > 0

        buckets: dict[tuple[str, float], float] = defaultdict(float)
        for _, latency, each_s, chats in self.governor.timed:
            buckets[latency, EDGES[bisect_left(EDGES, each_s)]] += chats
            for name, value in ((f"{latency}_count", chats), (f"{latency}_sum", chats * each_s)):
                figures[name] = figures.get(name, 0.0) + value
        self.governor.timed.clear()
        # One look at the engine stands for the whole stretch, which is right on average.
        is_spare = is_up and status.sight not in SIGHT_WARNINGS and not status.chat_sequences
        self._latest = figures = figures | {
            "seconds": seconds,
            "open_seconds": seconds * status.open_sequences,
            "chat_open_seconds": seconds * status.chat_sequences,
            "chat_seconds": seconds * bool(status.chat_sequences),
            "spare_seconds": seconds * is_spare,
        }
        return Stretch(
            moment - seconds, moment, recorded_as(reason, loaded=loaded), loaded, figures, buckets
        )

    def _save(self, stretches: list[Stretch], blocks: list[Block]) -> None:
        with self.db.write() as session:
            if name := name_if_unchanged(session, self.backend):
                shift = now(session) - self.clock()
                moved = (replace(s, begin=s.begin + shift, end=s.end + shift) for s in stretches)
                store.add(session, name, moved)
                experiment.add(session, name, blocks)
