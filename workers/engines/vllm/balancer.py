"""Sum the pages of replicas that take turns to answer `/metrics` behind one URL."""

from dataclasses import replace
from typing import Any

from workers.governor.signals import EngineSample, Histogram

# A replica has gone once it has missed so many turns, which chance makes it do once in 160,000.
_MISSED_TURNS = 12
_SUMMED = (
    *("running", "ranks", "generated_tokens", "prompt_tokens", "computed_tokens"),
    *("admitted_tokens", "first_tokens", "first_token_seconds", "token_gaps", "token_gap_seconds"),
    *("finished", "finished_tpot_seconds"),
)


class Balancer:
    def __init__(self) -> None:
        self._pages: dict[float | None, tuple[int, float, EngineSample]] = {}
        """The latest of each replica by its start time, with its number and when it was read."""
        self._readings = 0
        self._has_several = False

    def add(self, now: float, page: EngineSample) -> EngineSample:
        """Return what is known of all that is behind the URL."""
        earlier = self._pages.get(page.started_at)
        # A new start time may be a restart. It is a replica only if an earlier one comes back.
        came_back = earlier is not None and earlier[0] < self._readings
        self._readings += 1
        self._pages[page.started_at] = self._readings, now, page
        oldest = self._readings - _MISSED_TURNS * len(self._pages)
        self._pages = {key: one for key, one in self._pages.items() if one[0] > oldest}
        self._has_several = (self._has_several or came_back) and len(self._pages) > 1
        if not self._has_several:
            return page
        _, times, pages = zip(*self._pages.values(), strict=True)
        return replace(summed(page, pages), lag_s=now - min(times))


def summed(latest: EngineSample, pages: tuple[EngineSample, ...]) -> EngineSample:
    plugins = [page.plugin for page in pages if page.plugin]
    waiting = sum(page.waiting for page in pages)
    sums: dict[str, Any] = {name: sum(getattr(page, name) for page in pages) for name in _SUMMED}
    return replace(
        latest,
        **sums,
        waiting=waiting,
        # While any replica has room, a queue on another is the balancer's doing, and passes.
        deferred=waiting - len(pages) * min(page.queued for page in pages),
        kv_usage=max(page.kv_usage for page in pages),
        steps=latest.steps and sum(page.steps or 0 for page in pages),
        started_at=max(page.started_at or 0 for page in pages),
        by_replica=tuple(page.running + page.waiting for page in pages),
        plugin=latest.plugin
        and replace(
            latest.plugin,
            ttft=sum((one.ttft for one in plugins), Histogram()),
            tpot=sum((one.tpot for one in plugins), Histogram()),
        ),
    )
