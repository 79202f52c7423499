"""Space prompts so that the chats which wait behind them leave TTFT's 95th percentile in bounds.

A prompt is computed whole. Whether the wait for it matters depends on chat's own TTFTs: where they
are all alike, any wait puts a chat in the tail, and where they vary, a short one seldom does.
"""

from math import inf

import numpy as np

from app.contract.policy import Policy

# So many place the percentile well.
_REMEMBERED = 500
# These TTFTs are already longer for our steps, so prompts get only this part of the bound's slack.
_SLACK_USED = 0.65
# Of the 5% of chats that may be beyond the bound, some are so by themselves. We may add this part
# of the rest, which leaves room for chance, and in any case the second share of all chats.
_TAIL, _ROOM_USED, _LEAST_ROOM = 0.05, 0.6, 0.01


class Ttfts:
    """Those of recent chats that met no prompt of ours."""

    def __init__(self) -> None:
        self._seconds, self._p95 = np.empty(0), 0.0

    def add(self, seconds: float) -> None:
        self._seconds = np.append(self._seconds[-_REMEMBERED:], seconds)
        self._p95 = float(np.quantile(self._seconds, 1 - _TAIL))

    def pause_after(self, step_s: float, policy: Policy) -> float:
        """How long it must be from a step so long until the next one."""
        if not self._p95:
            return 0.0
        slowdown = 1 + _SLACK_USED * ((policy.slowdown or inf) - 1)
        slack_s = min(slowdown * self._p95, policy.ttft_seconds or inf) - self._seconds
        # A chat that arrives this early in the step is pushed beyond the bound.
        harmful_s = np.mean((step_s - slack_s).clip(min=0) * (slack_s > 0))
        room = max(_ROOM_USED * (_TAIL - np.mean(slack_s <= 0)), _LEAST_ROOM)
        return float(harmful_s / room / policy.allowance)
