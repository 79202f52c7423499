"""Turn an engine's running totals into the latencies of single chats, as nearly as they allow."""

from collections.abc import Iterator
from math import inf, sqrt

from app.experiment.blocks import LATENCIES, Timed, TimedBy
from slackwater_vllm.report import BUCKET_SECONDS
from workers.governor.signals import EngineSample, Histogram

_MIDDLES_S = [
    sqrt(low * high)
    for low, high in zip((BUCKET_SECONDS[0], *BUCKET_SECONDS), (*BUCKET_SECONDS, 60.0), strict=True)
]
# A control window has fewer readings, and so coarser means. Those of both arms are of this long.
CELL_S = 0.5
# We hear of our request's end within this time of when the engine counts it.
_REPLY_S = 0.03


class EngineClock:
    def __init__(self) -> None:
        self.chats_ended = 0.0
        self._before: tuple[float, float, EngineSample] | None = None
        self._ours_ended_at = -inf
        self._unconfirmed: tuple[float, float, float] | None = None
        self._cell_at, self._cell_s, self._cell_chats = -inf, 0.0, 0.0

    def ours_ended(self, now: float, answered: int) -> None:
        self._ours_ended_at = now
        if self._before and not _has_plugin(self._before[2]):
            self.chats_ended -= answered

    def read(
        self, now: float, asked_at: float, sample: EngineSample, chat_s: float
    ) -> Iterator[tuple[TimedBy, Timed]]:
        """A chat shows at its first token and at its end, which is `chat_s` after it came."""
        last, self._before = self._before, (now, asked_at, sample)
        if not (last and sample.follows(last[2])):
            return
        read_at, asked_before, before = last
        if sample.plugin and before.plugin and _has_plugin(sample):
            for latency in LATENCIES:
                new = getattr(sample.plugin, latency).since(getattr(before.plugin, latency))
                self.chats_ended += new.count * (latency == "tpot")
                for seconds, chats in _spread(new):
                    came = (read_at + now) / 2 - (chat_s if latency == "tpot" else seconds)
                    yield TimedBy.PLUGIN, Timed(came, latency, seconds, chats)
            return
        # vLLM times our requests along with chat, so only readings with none of ours in them count.
        if self._unconfirmed and self._ours_ended_at < self._unconfirmed[0]:
            self._cell_s += self._unconfirmed[1]
            self._cell_chats += self._unconfirmed[2]
        if now - self._cell_at >= CELL_S:
            if self._cell_chats and self._cell_s > 0:
                came, tpot = read_at - CELL_S / 2 - chat_s, self._cell_s / self._cell_chats
                yield TimedBy.METRICS, Timed(came, "tpot", tpot, self._cell_chats)
            self._cell_at, self._cell_s, self._cell_chats = now, 0.0, 0.0
        ended = sample.finished - before.finished
        self.chats_ended += ended
        tpots_s = sample.finished_tpot_seconds - before.finished_tpot_seconds
        self._unconfirmed = asked_before - before.lag_s - _REPLY_S, tpots_s, ended


def _has_plugin(sample: EngineSample) -> bool:
    return bool(sample.plugin and sample.plugin.active)


def _spread(new: Histogram) -> list[tuple[float, float]]:
    """The buckets are coarse, but the sum is exact, and it says where in them the chats are."""
    filled = [(middle, n) for middle, n in zip(_MIDDLES_S, new.buckets, strict=False) if n > 0]
    if not filled or new.seconds <= 0:
        return []
    scale = new.seconds / sum(middle * chats for middle, chats in filled)
    return [(middle * scale, chats) for middle, chats in filled]
