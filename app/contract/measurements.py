"""What each version did to real traffic, and the warning when it does worse than the one before."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from app.access.audit import record
from app.access.caller import Caller
from app.contract.live import contract_of
from app.contract.models import ContractVersion, Measurement
from app.infra.db import now

log = logging.getLogger(__name__)

Means = dict[str, float]

TTFT, TPOT, SLOWDOWN, HARVEST = "chat_ttft", "chat_tpot", "slowdown", "batch_tokens_per_second"
# A mean of less than this says more about a few chats than about the contract.
_ENOUGH_SECONDS = {TTFT: 5.0, TPOT: 5.0, SLOWDOWN: 5.0, HARVEST: 30.0}
# An engine's own speed drifts by about a quarter, and first tokens vary more than that.
_WORSE = {TTFT: 1.75, TPOT: 1.35}
_LABELS = {TTFT: "time to first token", TPOT: "time per token"}
_HARVEST_KEPT = 0.5
_CLEARLY_FASTER = 0.9
_WATCH = Caller(name="slackwater")


def record_measurement(
    session: Session, version: int, backend: str, seconds: float, values: dict[str, float | None]
) -> None:
    """For the holder of the backend's lease, about once a second while it has work."""
    current = session.get_one(ContractVersion, version)
    if contract_of(current).periods(backend, now(session)):
        # What the timetable changes is meant, and is no fault of the version.
        return
    for figure, value in values.items():
        if value is None or not math.isfinite(value):
            continue
        key = {"version": version, "backend": backend, "figure": figure}
        row = session.get(Measurement, key) or Measurement(**key, mean=0.0, seconds=0.0)
        row.seconds += seconds
        row.mean += (value - row.mean) * seconds / row.seconds
        session.add(row)
    if current.warned_at is None and (found := regressions(session, current)):
        current.warned_at = now(session)
        record(session, _WATCH, "contract.regression", str(version), " ".join(found))
        log.warning("%s", " ".join(found))


def measured(session: Session, version: int) -> dict[str, Means]:
    """By backend, the figures that have been watched for long enough."""
    found: dict[str, Means] = defaultdict(dict)
    for row in session.scalars(select(Measurement).where(Measurement.version == version)):
        if row.seconds >= _ENOUGH_SECONDS[row.figure]:
            found[row.backend][row.figure] = row.mean
    return dict(found)


def measured_before(session: Session, version: int) -> int | None:
    """The latest earlier version that was live long enough to compare with."""
    query = select(func.max(Measurement.version)).where(
        Measurement.version < version, Measurement.seconds >= min(_ENOUGH_SECONDS.values())
    )
    return session.scalar(query)


def rollback_target(row: ContractVersion) -> int | None:
    named = contract_of(row).evidence.rollback_to
    if named is not None and named < row.version:
        return named
    return row.version - 1 if row.version else None


def regressions(session: Session, row: ContractVersion) -> list[str]:
    # Against the version that it undid, a rollback would look like a loss of harvest.
    if row.version == 0 or row.restores is not None:
        return []
    contract, earlier = contract_of(row), measured_before(session, row.version)
    evidence, before = contract.evidence, {}
    # Under another timetable the means are of other hours, which have other traffic.
    if earlier is not None and (
        contract_of(session.get_one(ContractVersion, earlier)).timetable == contract.timetable
    ):
        before = measured(session, earlier)
    named = evidence.rollback_to is not None or earlier is None
    target = rollback_target(row) if named else earlier
    return [
        f"Contract version {row.version} looks like a regression on {backend}: "
        f"{'; '.join(causes)}. To undo it: slackwater contract rollback --to {target}"
        for backend, means in measured(session, row.version).items()
        if (causes := list(_causes(means, before.get(backend, {}), evidence.max_slowdown)))
    ]


def _causes(after: Means, before: Means, max_slowdown: float | None) -> Iterator[str]:
    changes = {name: after[name] / before[name] for name in after if before.get(name)}
    for name, worse in _WORSE.items():
        if changes.get(name, 1) > worse:
            yield (
                f"chat's {_LABELS[name]} went from {before[name] * 1000:.0f} "
                f"to {after[name] * 1000:.0f} ms"
            )
    if max_slowdown is not None and after.get(SLOWDOWN, 1) > max_slowdown:
        yield (
            f"chat is about {after[SLOWDOWN]:.2f} times slower than alone, "
            f"where the evidence allows {max_slowdown:g}"
        )
    # Harvest that was given up for quicker chat is a choice.
    bought_speed = any(changes.get(name, 1) < _CLEARLY_FASTER for name in _WORSE)
    if changes.get(HARVEST, 1) < _HARVEST_KEPT and not bought_speed:
        yield f"batch work went from {before[HARVEST]:.0f} to {after[HARVEST]:.0f} tokens a second"
