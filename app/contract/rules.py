"""What a contract must satisfy beyond the types of its fields."""

from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from zoneinfo import available_timezones

from app.contract.document import EVERY_BACKEND, Bound, Contract, QueueClass, Timetable
from app.contract.guard import ALLOWABLE_FIELDS

Location = tuple[str | int, ...]
Breach = tuple[Location, str]


def breaches(contract: Contract) -> Iterator[Breach]:
    """Where the document contradicts itself, or would let jobs hurt chat."""
    bounds: dict[Location, Bound | None] = {("bound",): contract.bound}
    bounds |= {("backends", name, "bound"): own.bound for name, own in contract.backends.items()}
    if timetable := contract.timetable:
        for index, period in enumerate(timetable.periods):
            bounds["timetable", "periods", index, "bound"] = period.bound
        yield from _timetable_breaches(timetable)
    for place, bound in bounds.items():
        if bound and not (bound.slowdown or bound.ttft_seconds or bound.tpot_seconds):
            yield place, "set at least one of slowdown, ttft_seconds and tpot_seconds"
    jobs = contract.classes_for("jobs")
    if contract.default_class not in jobs:
        yield (
            ("default_class",) if "default_class" in contract.model_fields_set else ("classes",),
            f"the default_class, {contract.default_class}, is not a job class "
            f"(those are: {_listed(jobs)})",
        )
    yield from _share_breaches(jobs)
    for name, queue_class in contract.classes.items():
        for location, cause in _class_breaches(contract, name, queue_class):
            yield ("classes", name, *location), cause
    for name, declared in contract.backends.items():
        if declared.tgi is not None and declared.engine != "tgi":
            yield ("backends", name, "tgi"), "these settings need `engine: tgi`"
        if declared.assumed_engine != "vllm" and declared.scheduling_policy == "priority":
            yield ("backends", name, "scheduling_policy"), "only vLLM schedules by priority"
    for index, field in enumerate(contract.requests.engine_fields):
        if field not in ALLOWABLE_FIELDS:
            yield (
                ("requests", "engine_fields", index),
                f"{field} is not a guarded field (those are: {_listed(sorted(ALLOWABLE_FIELDS))})",
            )


def conflicts(
    contract: Contract, unfinished: Mapping[str, int], backends: Collection[str], live_version: int
) -> Iterator[Breach]:
    """Where the document does not fit the service. `unfinished` counts batches by class."""
    if (contract.evidence.rollback_to or 0) > live_version:
        yield ("evidence", "rollback_to"), f"the newest version is {live_version}"
    jobs = contract.classes_for("jobs")
    for name, count in unfinished.items():
        if name not in jobs:
            yield (
                ("classes", name),
                f"this job class cannot be removed while it has unfinished batches ({count})",
            )
    for name, queue_class in contract.classes.items():
        when_full = queue_class.when_full
        if when_full.action == "reroute" and when_full.to not in backends:
            yield (
                ("classes", name, "when_full", "to"),
                f"no backend is named {when_full.to} (there are: {_listed(sorted(backends))})",
            )


def unknown_backends(contract: Contract, backends: Collection[str]) -> Iterator[str]:
    """These are only warnings, since a backend may be added later."""
    for name in contract.backends:
        if name not in (EVERY_BACKEND, *backends):
            yield f"The contract has declarations for {name}, but no backend has that name."
    for period in contract.timetable.periods if contract.timetable else ():
        for name in period.backends or ():
            if name not in backends:
                yield f"The timetable has a period for {name}, but no backend has that name."


def _timetable_breaches(timetable: Timetable) -> Iterator[Breach]:
    # `localtime` is each machine's own zone, on which two processes may disagree.
    zones = available_timezones() - {"localtime"}
    if timetable.time_zone not in zones:
        example = [*get_close_matches(timetable.time_zone, zones, 1, 0.5), "Europe/Berlin"][0]
        yield ("timetable", "time_zone"), f"this is not the name of a time zone, such as {example}"
    for index, period in enumerate(timetable.periods):
        place = "timetable", "periods", index
        if period.hold == (period.bound is not None):
            yield place, "a period needs either `hold: true` or a `bound`"
        if len(set(period.minutes)) == 1:
            yield (*place, "hours"), "it ends as it begins; for whole days, leave `hours` out"


def _share_breaches(jobs: Mapping[str, QueueClass]) -> Iterator[Breach]:
    sharing = [name for name, found in jobs.items() if found.min_share]
    total = sum(jobs[name].min_share for name in sharing)
    if round(total, 9) > 1:
        yield (
            ("classes", sharing[-1], "min_share"),
            f"the minimum shares of {_listed(sharing)} add up to {total * 100:g}%, over 100%",
        )


def _class_breaches(contract: Contract, name: str, own: QueueClass) -> Iterator[Breach]:
    limits = own.limits
    if own.traffic == "jobs":
        # Chat that bypasses the gateway has priority 0, whatever the classes say.
        live = [("chat", 0), *((n, c.priority) for n, c in contract.classes_for("gateway").items())]
        rival, priority = live[-1]
        if own.priority <= priority:
            yield (
                ("priority",),
                f"a job class must be less urgent than {rival}: use a number above {priority}",
            )
    else:
        if own.min_share:
            yield ("min_share",), "only a job class has a share"
        if own.order != "fair":
            yield ("order",), "only a job class has an order"
        if limits.queued_tokens:
            yield ("limits", "queued_tokens"), "a gateway class is limited by open_requests"
        if limits.wait_seconds:
            yield ("limits", "wait_seconds"), "only a job class takes flex requests"
    if limits.max_tokens and (limits.default_max_tokens or 0) > limits.max_tokens:
        yield ("limits", "default_max_tokens"), f"it is above max_tokens, {limits.max_tokens}"
    yield from _when_full_breaches(contract, name, own)


def _when_full_breaches(contract: Contract, name: str, own: QueueClass) -> Iterator[Breach]:
    action, to = own.when_full.action, own.when_full.to
    ceiling = "queued_tokens" if own.traffic == "jobs" else "open_requests"
    if action != "queue" and getattr(own.limits, ceiling) is None:
        yield ("when_full",), f"the class can never be full: set limits.{ceiling}"
    if action in ("queue", "reject"):
        if to is not None:
            yield ("when_full", "to"), f"{action} takes no `to`"
    elif to is None:
        target = "class" if action == "downgrade" else "backend"
        yield ("when_full", "action"), f"{action} needs `to`, the name of a {target}"
    elif action == "downgrade":
        peers = contract.classes_for(own.traffic)
        if to not in peers:
            yield ("when_full", "to"), f"{to} is not one of the classes {_listed(peers)}"
        elif loop := _downgrade_loop(contract, name):
            yield ("when_full", "to"), f"the downgrades form a loop: {' -> '.join(loop)}"
        elif peers[to].priority < own.priority:
            yield ("when_full", "to"), f"{to} is more urgent than {name}, so this is no downgrade"


def _downgrade_loop(contract: Contract, start: str) -> list[str] | None:
    path = [start]
    while (found := contract.classes.get(path[-1])) and found.when_full.action == "downgrade":
        following = found.when_full.to or ""
        if following in path:
            return [*path, start] if following == start else None
        path.append(following)
    return None


def _listed(names: Collection[str]) -> str:
    return ", ".join(names) or "none"
