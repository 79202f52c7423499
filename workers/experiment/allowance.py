"""Set the allowance by the measurement: down quickly on a breach, up slowly while there is room."""

from collections import deque
from collections.abc import Iterable
from math import log, sqrt

from app.experiment.blocks import Block, Timed
from app.experiment.slowdown import BlockComparison, Ratio, Slowdown, measure

KEPT_BLOCKS = 100
# At the least, work all but stops near chat. At the most, it gets twice what is predicted.
_LEAST, _MOST = 0.004, 2.0
# A change aims at this share of the slack, and is within these factors.
_AIM, _DEEPEST_CUT, _SLIGHTEST_RISE, _STEEPEST_RISE, _STEEPEST_RETURN = 0.85, 0.15, 1.05, 1.3, 2.0
# A cut assumes that the harm falls in proportion. Where one has not helped, the next is this deep.
_REPEATED_CUT = 0.5
# Proof of a breach takes long. So after so many blocks it is enough that one is likely, with this
# chance of error, by an interval so narrow that no chat at its usual speed would give it.
_ENOUGH_BLOCKS, _LIKELY, _NARROW = 8, 1 / 6, 1.3
# A wide interval is tried at each block, and is far off when it errs, so it needs this chance.
_CERTAIN = 0.003
# After a cut so deep, or an alarm, half of the time is control for so many blocks.
_URGENT_CUT, _URGENT_BLOCKS = 0.6, 6
# One window in so many is a control window, at first and once settled. It doubles after each
# few blocks, but stays at the second number while a cost shows that may be over the bound.
_FIRST_WINDOWS, _DOUBTFUL_WINDOWS, _SETTLED_WINDOWS, _DOUBLING_BLOCKS = 4, 8, 32, 4
# The alarm compares the means of so many chats. It takes a rise by this factor and by 2 sigma, in
# more seconds with chat than a burst has.
_RECENT_CHATS, _USUAL_CHATS, _ALARMING, _ALARMING_SECONDS = 20, 500, 1.3, 30


class Allowance:
    def __init__(self, value: float, since: float, blocks: Iterable[Block]) -> None:
        self.value, self.since = value, since
        self._blocks = deque(blocks, maxlen=KEPT_BLOCKS)
        """Those that have run at this value."""
        self.slowdown = measure(list(self._blocks))
        self._urgent, self._chats = 0, 0.0
        self._recent = self._usual = self._variance = 0.0
        self._slow_at: set[int] = set()

    def windows(self) -> int:
        """Of how many windows one should be a control window."""
        if self._urgent:
            return 2
        if self.slowdown.verdict == "within":
            return _SETTLED_WINDOWS
        is_over = any(f.ratio > f.most and f.low > 1 for f in self.slowdown.bounded())
        doubled = _FIRST_WINDOWS << len(self._blocks) // _DOUBLING_BLOCKS
        return min(doubled, _DOUBTFUL_WINDOWS if is_over else _SETTLED_WINDOWS)

    def restart(self, moment: float, value: float) -> None:
        self.value, self.since = round(min(max(value, _LEAST), _MOST), 3), moment
        self._blocks.clear()
        self.slowdown = Slowdown()

    def add(self, moment: float, block: Block) -> None:
        if block.start < self.since:
            return
        self._blocks.append(block)
        blocks, was_urgent = list(self._blocks), self._urgent
        self._urgent, has_enough = max(0, self._urgent - 1), len(blocks) >= _ENOUGH_BLOCKS
        whole = BlockComparison(blocks)
        self.slowdown, likely = whole.measure(), whole.measure(_LIKELY)
        if was_urgent:
            lately = measure(blocks[was_urgent - _URGENT_BLOCKS - 1 :], _LIKELY)
        else:
            lately = likely if has_enough else Slowdown()
        evidence = self.slowdown.bounded() + measure(blocks[-_ENOUGH_BLOCKS:]).bounded()
        evidence = [*filter(_is_narrow, evidence + lately.bounded())]
        evidence += whole.measure(_CERTAIN).bounded()
        if cuts := [_AIM * (f.most - 1) / (f.low - 1) for f in evidence if f.low > f.most]:
            cut = min(*cuts, _REPEATED_CUT if self.value < 1 else 1.0)
            self.restart(moment, self.value * max(cut, _DEEPEST_CUT))
            self._urgent = _URGENT_BLOCKS if cut < _URGENT_CUT else 0
        elif has_enough and (rise := self._rise(likely)) > _SLIGHTEST_RISE:
            self.restart(moment, min(self.value * rise, 1.0 if self.value < 1 else _MOST))

    def is_alarmed_by(self, timed: Timed) -> bool:
        """Rare control windows take long to show a new cost, so a sudden rise hastens them."""
        self._chats += timed.chats
        value = log(timed.seconds)
        recent, usual = (
            min(1.0, timed.chats / min(self._chats, most)) for most in (_RECENT_CHATS, _USUAL_CHATS)
        )
        self._recent += recent * (value - self._recent)
        rise = self._recent - self._usual
        if self._chats < _RECENT_CHATS or rise < max(log(_ALARMING), 2 * sqrt(self._variance)):
            self._usual += usual * (value - self._usual)
            self._variance += usual * ((self._recent - self._usual) ** 2 - self._variance)
            self._slow_at.clear()
            return False
        self._slow_at.add(int(timed.arrived_at))
        if len(self._slow_at) < _ALARMING_SECONDS:
            return False
        self._usual, self._slow_at = self._recent, set()
        # Where chat itself varies this much, a few more windows would show nothing.
        if not (self.slowdown.tpot_p50 and _is_narrow(self.slowdown.tpot_p50)):
            return False
        self._urgent = _URGENT_BLOCKS
        return True

    def _rise(self, likely: Slowdown) -> float:
        if 2 * sum(block.saturated for block in self._blocks) < len(self._blocks):
            return 1.0
        found = self.slowdown
        if self.value >= 1:
            # Beyond the prediction, all four figures have to be clear of the bound.
            is_clear = found.ttft_p95 and found.tpot_p95 and found.verdict == "within"
            figures = found.bounded() if is_clear and self.value < _MOST else []
            return min(_room(figures, 1.0), _STEEPEST_RISE)
        # Below it, a figure that is only noise is no reason to stay, or noise would walk it down.
        costly = {name for name, f in found.figures().items() if f.low > 1}
        figures = [f for name, f in likely.figures().items() if name in costly or _is_narrow(f)]
        if any(f.high > f.most for f in figures):
            return 1.0
        return min(_room(figures, _STEEPEST_RISE), _STEEPEST_RETURN)


def _room(figures: list[Ratio], default: float) -> float:
    return min((_AIM * (f.most - 1) / max(f.ratio - 1, 0.01) for f in figures), default=default)


def _is_narrow(found: Ratio) -> bool:
    return found.high < _NARROW * found.low
