"""What the forecast costs with 10,000 unfinished batches: `python -m bench.deadlines.scale`.

The whole service feeds an engine that answers at once. The forecast is on and off in turns, and
each turn that has it begins with a new one, which is more often than the service would make them.
"""

import random
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import click
from sqlalchemy import func, insert, select, true, update

from app.forecast.models import Forecaster
from app.infra.db import Database, now
from app.infra.ids import new_id
from app.ledger.models import Batch, BatchForecast, Lane, Request
from app.settings import Settings
from bench.throughput.deployment import Deployment, deployed
from bench.throughput.engines import instant_engine
from bench.throughput.inputs import MODEL, chats
from slackwater._cli.output import print_table

_LINES = 50
_TENANTS = 20
_NEVER = 1e12


@click.command()
@click.option("--batches", type=click.IntRange(100, 100_000), default=10_000, show_default=True)
@click.option("--seconds", type=click.IntRange(1, 120), default=10, show_default=True)
def main(batches: int, seconds: int) -> None:
    figures: dict[bool, list[tuple[float, ...]]] = defaultdict(list)
    with (
        tempfile.TemporaryDirectory(prefix="slackwater-") as name,
        instant_engine(folder := Path(name)) as url,
        deployed(folder, [url], scaled_out=False) as service,
        closing(Database(Settings(next(folder.glob("data-*"))).database)) as db,
    ):
        service.run((source := chats(_LINES, 8)).write(folder), source)
        _copy_batch(db, batches)
        # The limiter starts with a few requests, and takes a while to fill the engine.
        _turn(service, db, True, 3 * seconds)
        # There and back, so that a drift in the machine's speed falls on both alike.
        for is_on in (False, True, True, False) * 2:
            figures[is_on].append(_turn(service, db, is_on, seconds))
        with db.read() as session:
            forecast = session.scalar(select(func.count()).select_from(BatchForecast))
    rows = [("", "WITHOUT", "WITH THE FORECAST")]
    for n, label in enumerate(("Answers a second", "A page of 100 batches, ms", "The same at p95")):
        without, beside = ([turn[n] for turn in figures[is_on]] for is_on in (False, True))
        rows.append((label, _summary(without), _summary(beside)))
    click.echo(f"{forecast:,} of {batches:,} batches have a forecast. Means of 4 turns, and range.")
    print_table(rows)


def _summary(values: list[float]) -> str:
    return f"{statistics.mean(values):.0f} ({min(values):.0f} to {max(values):.0f})"


def _turn(service: Deployment, db: Database, is_on: bool, seconds: int) -> tuple[float, ...]:
    def answers() -> int:
        with db.read() as session:
            return session.scalars(select(func.sum(Batch.completed))).one()

    def set_due_at(moment: float) -> bool:
        with db.write() as session:
            other = update(Forecaster).where(Forecaster.due_at != moment).values(due_at=moment)
            return bool(session.connection().execute(other).rowcount)

    # A forecast that is under way keeps moving the time of the next.
    while set_due_at(_NEVER):
        time.sleep(1)
    if is_on:
        set_due_at(0)
    before, began, pages = answers(), time.monotonic(), []
    while (asked := time.monotonic()) < began + seconds:
        service.client.batches.with_raw_response.list(limit=100)
        pages.append(1000 * (time.monotonic() - asked))
        time.sleep(0.25)
    rate = (answers() - before) / (time.monotonic() - began)
    return rate, statistics.median(pages), sorted(pages)[int(0.95 * len(pages))]


def _copy_batch(db: Database, count: int) -> None:
    """Unfinished copies of the one batch, from several tenants and with all kinds of deadlines."""
    rng = random.Random(0)
    with db.write() as session:
        first, moment = session.scalars(select(Batch)).one(), now(session)
        kept = ("endpoint", "input_file_id", "input_key", "estimated_tokens", "models", "total")
        common = {name: getattr(first, name) for name in kept} | {
            "status": "in_progress",
            "completion_window": "7d",
            "queue_class": "batch",
            "created_at": moment,
            "in_progress_at": moment,
            "expires_at": moment + 7 * 86400,
        }
        own = [
            {
                "id": new_id("batch_"),
                "tenant": f"tenant-{n % _TENANTS}" if n % _TENANTS else first.tenant,
                "deadline_at": moment + 600 * 1000 ** rng.random(),
            }
            for n in range(count)
        ]
        session.execute(insert(Batch), [common | row for row in own])
        copies = select(Batch.number).where(Batch.number != first.number).subquery()
        lane = {"number": 0, "model": MODEL, "unfinished": first.total}
        numbers = session.scalars(select(copies))
        session.execute(insert(Lane), [lane | {"batch_number": number} for number in numbers])
        places = Request.position, Request.lane, Request.input_offset, Request.input_length
        lines = select(copies.c.number, *places).join_from(Request, copies, true())
        session.execute(insert(Request).from_select([Request.batch_number, *places], lines))


if __name__ == "__main__":
    main()
