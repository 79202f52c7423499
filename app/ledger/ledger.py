"""What a dispatcher reads and writes: open batches, claims, and what became of them.

Every call blocks, and costs the same whatever the size of the batch.

Rows are locked in one order, so that nothing can deadlock: the backend, batches by number, and
then their requests. Dispatchers claim side by side, and take turns only to commit to one batch.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Text,
    bindparam,
    case,
    cast,
    exists,
    func,
    select,
    text,
    update,
)
from sqlalchemy.orm import Session, load_only

from app.backends.addresses import names_of
from app.backends.labels import label
from app.backends.models import Backend
from app.history import usage
from app.infra.broker import Task
from app.infra.db import NOW, Database, now
from app.infra.services import Services
from app.ledger import bulk, segments, suspects
from app.ledger.intake import claimable, may_work, ramp_limit
from app.ledger.leases import Lease, hold, return_claims
from app.ledger.lifecycle import CLOSING, ENDED, BatchStatus
from app.ledger.models import (
    DEADLINE,
    DUE_AT,
    IS_PENDING,
    Batch,
    BatchForecast,
    Lane,
    Request,
    State,
    Suspect,
)
from app.ledger.outcomes import Outcome
from app.ledger.results import ROWS, RequestRow, first_page, load_requests
from slackwater._shared.tables.fingerprint import METADATA_KEY

# A dispatcher walks its batches at every step, so it is shown only so many of a long queue.
_MOST_OPEN_LANES = 256

ALL_CLAIMED = "all_claimed"
"""A dispatcher's reason for a batch of which it would take more, if others did not hold it."""

_RUNNABLE = (
    Batch.status == BatchStatus.IN_PROGRESS,
    Batch.admitted,
    ~Batch.paused,
    Batch.held_at.is_(None),
    Batch.expires_at > NOW,
)
# It is searched as text, since PostgreSQL cannot look into JSON that holds a NUL.
_IS_TABLE = cast(Batch.user_metadata, Text).contains(f'"{METADATA_KEY}":', autoescape=True)
_COUNTED_IN_USAGE = ("failed", "input_tokens", "output_tokens")
_IS_DUE = Request.not_before.is_(None) | (Request.not_before <= NOW)


@dataclass(frozen=True, slots=True)
class OpenBatch:
    id: str
    number: int
    """Rises in the order of arrival."""
    tenant: str
    queue_class: str
    endpoint: str
    lanes: Mapping[int, str]
    """The models, among those asked about, for which it has unfinished requests."""
    unfinished: int
    """For those models, whether claimed or not, but for other backends' suspects."""
    flex: bool = False
    """It is not in the ledger, and stands for flex requests that come to the dispatcher unasked."""
    seconds_left: float = 86400.0
    """Until its deadline, or once that has passed, until the end of its window."""
    seconds_to_deadline: float = 86400.0
    urgent: bool = False
    is_table: bool = False
    """It was made from a table's rows, so its requests are ours to pack."""

    @property
    def account(self) -> tuple[str, str]:
        return self.queue_class, self.tenant


@dataclass(frozen=True, slots=True, eq=False)
class Claim:
    batch_id: str
    position: int
    lane: int
    custom_id: str
    url: str
    body: dict[str, Any]
    """Its `model` is the name that the backend serves."""
    size: int
    """The length of its line, in bytes."""
    attempts: int
    """Failed attempts so far."""
    crashes: int | None = None
    """For a suspect, at how many it was open."""
    index: int = 0
    """In the file."""


@dataclass(frozen=True, slots=True)
class Finished:
    claim: Claim
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Returned:
    """Back to its original position. With the defaults, it is as if never claimed."""

    claim: Claim
    attempts: int | None = None
    """The new count of failed attempts."""
    delay: float = 0.0
    """Seconds before anybody may claim it again."""
    incident: suspects.Incident | None = None
    """What befell the backend while it was open, which makes it a suspect."""


def open_batches(
    db: Database,
    backend: str,
    models: Collection[str],
    begun: Collection[int] = (),
    by_arrival: Collection[str] = (),
) -> list[OpenBatch]:
    """The batches that this backend should be working on, oldest first.

    Of a long queue it gives those with the numbers `begun`, and the next few of each tenant in
    each class. `by_arrival` names the classes that ignore deadlines.

    One that drops out has been cancelled, paused, held or finished, or has expired: close its
    requests, commit what finished and return the rest. It cannot end before that.
    """
    runnable = (
        *_RUNNABLE,
        Batch.backend.is_(None) | Batch.backend.in_(names_of(backend)),
        Lane.unfinished > 0,
        Lane.model.in_(list(models)),
    )
    # For EXISTS, PostgreSQL may read every pending request. This takes one step in their index.
    first_pending = (
        select(Request.position)
        .where(IS_PENDING, Request.batch_number == Lane.batch_number)
        .where(Request.lane.between(Lane.number, Lane.number))
        .order_by(Request.lane, Request.position)
        .limit(1)
    )
    has_pending = first_pending.scalar_subquery().is_not(None)
    is_fcfs, is_urgent = Batch.queue_class.in_(by_arrival), BatchForecast.urgent.is_(True)
    turn = func.row_number().over(
        partition_by=(Batch.queue_class, case((is_fcfs, ""), else_=Batch.tenant), Lane.model),
        order_by=(~has_pending, ~is_urgent, case((is_fcfs, 0), else_=DUE_AT), Batch.number),
    )
    foremost = select(Batch.number).join(Lane).outerjoin(BatchForecast).where(*runnable)
    foremost = foremost.order_by(turn, DUE_AT).limit(_MOST_OPEN_LANES).correlate(None)
    chosen = select(foremost.subquery()).union(select(Batch.number).where(Batch.number.in_(begun)))
    out_of_reach = (
        select(func.count())
        .where(Suspect.batch_number == Lane.batch_number, Suspect.lane == Lane.number)
        .where(Suspect.backend_id.not_in(select(Backend.id).where(Backend.name == backend)))
        .scalar_subquery()
    )
    unfinished = Lane.unfinished - out_of_reach
    query = (
        select(Batch.id, Batch.number, Batch.tenant, Batch.queue_class, Batch.endpoint)
        .add_columns(Lane.number.label("lane"), Lane.model, unfinished.label("unfinished"))
        .add_columns((DUE_AT - NOW).label("seconds_left"), is_urgent.label("urgent"))
        .add_columns((DEADLINE - NOW).label("seconds_to_deadline"))
        .add_columns(_IS_TABLE.is_(True).label("is_table"))
        .join(Lane)
        .outerjoin(BatchForecast)
        .where(Batch.number.in_(chosen), *runnable, unfinished > 0, may_work(backend))
        .order_by(Batch.number)
    )
    with db.read() as session:
        rows = [dict(row) for row in session.execute(query).mappings()]
    batches = []
    for _, group in groupby(rows, key=lambda row: row["number"]):
        lanes = list(group)
        served = {lane.pop("lane"): lane.pop("model") for lane in lanes}
        total = sum(lane.pop("unfinished") for lane in lanes)
        batches.append(OpenBatch(**lanes[0], lanes=served, unfinished=total))
    return batches


def claim(
    services: Services, lease: Lease, batch: OpenBatch, limit: int, suspect_places: int = 0
) -> list[Claim]:
    """Take up to `limit` of the batch's earliest eligible requests, in order.

    Large lines make a claim shorter, so only an empty one means that nothing is eligible now.
    If this raises, requests may have been claimed all the same: call `return_orphaned_claims`.
    """
    with services.db.write() as session:
        limit = claimable(session, hold(session, lease), limit)
        # The weakest lock: it keeps a cancel waiting, and neither other claims nor commits.
        runnable = select(Batch).where(Batch.number == batch.number, *_RUNNABLE)
        runnable = runnable.options(load_only(Batch.input_key, Batch.suspects))
        found = session.scalar(runnable.with_for_update(read=True, key_share=True))
        if found is None or found.input_key is None or not limit:
            return []
        rows = _own_suspects(session, lease, batch, suspect_places) if found.suspects else []
        rows = sorted(rows + _earliest(session, batch, limit), key=lambda row: row.position)
        if not (rows := first_page(rows[:limit], requests=True, results=False)):
            return []
        taken = update(Request).where(_among(session, batch.number, [r.position for r in rows]))
        session.connection().execute(taken.values(state=State.CLAIMED, claimed_by=lease.backend.id))
    # Outside the transaction, so that a slow store holds no lock.
    load_requests(services, found, rows)
    return [
        Claim(
            batch_id=batch.id,
            position=row.position,
            lane=row.lane,
            custom_id=row.request["custom_id"],
            url=row.request["url"],
            body=row.request["body"],
            size=row.input_length,
            attempts=row.attempts,
            crashes=row.crashes,
            index=row.index,
        )
        for row in rows
    ]


def _earliest(session: Session, batch: OpenBatch, limit: int) -> list[RequestRow]:
    if on_postgresql := bulk.on_postgresql(session):
        # With this, and the lane as a range, only the index of pending requests will do. Going by
        # its statistics, the planner might sort them all, or walk past all that have finished.
        session.execute(text("SET LOCAL enable_sort = off"))
    rows = []
    for lane in batch.lanes:
        in_lane = Request.lane.between(lane, lane) if on_postgresql else Request.lane == lane
        query = (
            ROWS.where(IS_PENDING, Request.batch_number == batch.number, in_lane, _IS_DUE)
            .where(~exists().where(suspects.ITS_REQUEST))
            .order_by(Request.lane, Request.position)
            .limit(limit)
            .with_for_update(skip_locked=True, key_share=True)
        )
        rows += bulk.fetch(session, query)
    return [RequestRow(*row) for row in rows]


def _own_suspects(
    session: Session, lease: Lease, batch: OpenBatch, places: int
) -> list[RequestRow]:
    query = (
        ROWS.add_columns(Suspect.crashes)
        .join(Suspect, suspects.ITS_REQUEST)
        .where(Suspect.batch_number == batch.number, Suspect.lane.in_(batch.lanes))
        # Not `IS_PENDING`, whose index would have the planner walk the whole batch.
        .where(Suspect.backend_id == lease.backend.id, Request.claimed_by.is_(None), _IS_DUE)
        .order_by(Suspect.position)
        .limit(places)
        .with_for_update(skip_locked=True, key_share=True, of=Request)
    )
    rows = []
    for row in session.execute(query):
        places -= suspects.places(row.crashes)
        if places >= 0:
            rows.append(RequestRow(*row))
    return rows


def return_orphaned_claims(
    db: Database, lease: Lease, batch: OpenBatch, held: Collection[int]
) -> None:
    """Give back the lease's claims on the batch, except for those at the positions `held`."""
    with db.write() as session:
        kept = select(bulk.table(session, ["position"], [[position] for position in held]))
        orphans = Request.batch_number == batch.number, Request.position.not_in(kept)
        return_claims(session, hold(session, lease), *orphans)


def wanted_elsewhere(db: Database, lease: Lease) -> set[tuple[str, str]]:
    """Each batch id and model for which another backend has room, and finds nothing to claim."""
    with db.read() as session:
        moment = now(session)
        others = session.scalars(
            select(Backend).where(Backend.id != lease.backend.id, Backend.lease_expires_at > NOW)
        ).all()
    return {
        (batch_id, model)
        for other in others
        if other.takes_work and ramp_limit(other, moment) is None
        for batch_id, (code, _) in (other.status or {}).get("batch_reasons", {}).items()
        if code == ALL_CLAIMED
        for model in other.models or ()
    }


def commit(
    services: Services,
    lease: Lease,
    finished: Sequence[Finished] = (),
    returned: Sequence[Returned] = (),
) -> None:
    """Save a group of changes, all or none.

    A request that the lease no longer claims is left alone, so a commit may be repeated.
    """
    results: defaultdict[str, list[segments.NewResult]] = defaultdict(list)
    for done in finished:
        of = done.claim
        result = segments.NewResult(of.position, of.lane, of.index, of.custom_id, done.outcome)
        results[of.batch_id].append(result)
    returns: defaultdict[str, list[Returned]] = defaultdict(list)
    for back in returned:
        returns[back.claim.batch_id].append(back)

    batch_ids = {*results, *returns}
    changed = select(Batch).where(Batch.id.in_(batch_ids)).order_by(Batch.number)
    served: defaultdict[tuple[usage.Account, str | None], Counter[str]] = defaultdict(Counter)
    try:
        for batch_id, group in results.items():
            segments.store(services, batch_id, group, label(lease.backend))
        with services.db.write() as session:
            hold(session, lease)
            batches = session.scalars(changed.with_for_update(key_share=True)).all()
            for batch in batches:
                added = _apply(session, lease, batch, results[batch.id], returns[batch.id])
                account = usage.Account(batch.tenant, batch.queue_class, flex=False)
                figures = Counter({name: added[name] for name in _COUNTED_IN_USAGE})
                figures["answers"] = added["completed"]
                # `+=` drops the zeros, so that a commit without results writes no usage.
                served[account, lease.backend.name] += figures
            usage.add(session, served)
    except Exception:
        # A process that wakes without its lease may meet a timeout first, and never try again.
        for batch_id in results:
            segments.discard_late_writes(services, batch_id)
        raise
    for batch in batches:
        if batch.status in CLOSING:
            services.broker.wake(Task.FINALIZE, batch.id)
        elif batch.status in ENDED:
            segments.discard_late_writes(services, batch.id)


def _apply(
    session: Session,
    lease: Lease,
    batch: Batch,
    results: list[segments.NewResult],
    returned: list[Returned],
) -> Counter[str]:
    positions = [result.position for result in results] + [back.claim.position for back in returned]
    holders = select(Request.position, Request.claimed_by)
    holders = holders.where(_among(session, batch.number, positions))
    ours = {at for at, holder in bulk.fetch(session, holders) if holder == lease.backend.id}

    ending = {result.position: result for result in results if result.position in ours}
    added = segments.record(session, batch, list(ending.values()))
    if batch.suspects and (cleared := ending.keys() & suspects.of_batch(session, batch).keys()):
        suspects.clear(session, batch, cleared)
    ours -= ending.keys()
    if returned := [back for back in returned if back.claim.position in ours]:
        _return(session, lease, batch, returned)
    return added


def _return(session: Session, lease: Lease, batch: Batch, returned: list[Returned]) -> None:
    moment = now(session)
    session.connection().execute(
        update(Request)
        .where(Request.batch_number == batch.number, Request.position == bindparam("at"))
        .values(state=State.PENDING, claimed_by=None),
        [
            {
                "at": back.claim.position,
                "attempts": back.claim.attempts if back.attempts is None else back.attempts,
                "not_before": moment + back.delay if back.delay > 0 else None,
            }
            for back in returned
        ],
    )
    incidents = {(b.claim.position, b.claim.lane): b.incident for b in returned if b.incident}
    if incidents:
        suspects.note(session, batch, lease.backend, incidents)


def _among(session: Session, batch_number: int, positions: Collection[int]) -> ColumnElement[bool]:
    rows = [(batch_number, position) for position in positions]
    keys = bulk.table(session, ("batch_number", "position"), rows)
    return (Request.batch_number == keys.c.batch_number) & (Request.position == keys.c.position)
