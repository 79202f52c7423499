"""Measures how the dashboard's routes slow with age: `python -m bench.dashboard_scale`.

Two API processes are asked in turns. One has a page of batches and five minutes of history, and
the other 10,000 batches and a week. All of it is made up, and no worker runs.
"""

import math
import random
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click
from sqlalchemy import insert

from app.fleet.registry import register
from app.history.models import Sample, figures_of
from app.history.store import EVER, KEPT
from app.infra.db import Database, now
from app.infra.ids import new_id
from app.infra.schema import migrate
from app.ledger.models import Batch
from app.settings import Settings
from bench.processes import free_port, running, slackwater
from slackwater._cli.output import print_table

WEEK = 7 * 86400
_OPEN_BATCHES = 20
_ROUTES = {
    "Batches": "dashboard/batches",
    "Batches, a search that finds none": "dashboard/batches?search=nothing",
    "Queue by class": "dashboard/queues",
    "Overview, 5 minutes": "dashboard/timeline?backend=gpu-0&since=5m",
    "Overview, 1 hour": "dashboard/timeline?backend=gpu-0&since=1h",
    "Overview, 24 hours": "dashboard/timeline?backend=gpu-0&since=24h",
    "Overview, 7 days": "dashboard/timeline?backend=gpu-0&since=7d",
    "Report, 24 hours": "slackwater/v1/report?since=24h",
    "Report, 7 days": "slackwater/v1/report?since=7d",
    "/metrics": "metrics",
}


@click.command()
@click.option("--backends", type=click.IntRange(1, 64), default=4, show_default=True)
@click.option("--rounds", type=click.IntRange(1, 1000), default=15, show_default=True)
def main(backends: int, rounds: int) -> None:
    names = [f"gpu-{number}" for number in range(backends)]
    with tempfile.TemporaryDirectory(prefix="slackwater-") as folder, ExitStack() as stack:
        urls = []
        for batches, seconds in ((25, 300), (10_000, WEEK)):
            data_dir, port = Path(folder, str(batches)), free_port()
            with closing(Database(Settings(data_dir).database)) as db:
                migrate(db)
                add_batches(db, batches)
                for number, name in enumerate(names):
                    register(db, f"{name}=http://127.0.0.1:{port}/{number}")
                    add_history(db, name, seconds)
            urls.append(url := f"http://127.0.0.1:{port}")
            command = slackwater("api", "--port", port, "--data-dir", data_dir)
            stack.enter_context(running(command, Path(folder, "log"), f"{url}/healthz"))
        rows = [("ROUTE", "NEW, MS", "AGED, MS", "RATIO", "AGED, KB")]
        for label, route in _ROUTES.items():
            turns = [[_fetch(f"{url}/{route}") for url in urls] for _ in range(rounds)]
            new, aged = (min(turn[arm][0] for turn in turns) for arm in (0, 1))
            size = turns[0][1][1] / 1000
            rows.append((label, f"{new:.0f}", f"{aged:.0f}", f"{aged / new:.1f}", f"{size:.0f}"))
    click.echo(f"The quickest of {rounds} turns, with {backends} backends, on SQLite.")
    print_table(rows)


def _fetch(url: str) -> tuple[float, int]:
    """Milliseconds and bytes."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    started = time.perf_counter()
    with direct.open(url, timeout=60) as reply:
        size = len(reply.read())
    return 1000 * (time.perf_counter() - started), size


def add_batches(db: Database, count: int) -> None:
    """The newest are paused, and the others have ended."""
    with db.write() as session:
        moment, rows = now(session), []
        for number in range(count):
            created_at = moment - WEEK * (count - number) / count
            is_open = number >= count - _OPEN_BATCHES
            rows.append(
                {
                    "id": new_id("batch_"),
                    "tenant": "default",
                    "name": f"job-{number}",
                    "keywords": f"job-{number}",
                    "endpoint": "/v1/chat/completions",
                    "input_file_id": new_id("file-"),
                    "completion_window": "30d",
                    "queue_class": "batch",
                    "status": "in_progress" if is_open else "completed",
                    "paused": is_open,
                    "models": ["test-model"],
                    "created_at": created_at,
                    "expires_at": created_at + 30 * 86400,
                    "completed_at": None if is_open else created_at + 50,
                    "total": 1000,
                    "completed": 400 if is_open else 1000,
                }
            )
        session.execute(insert(Batch), rows)


def add_history(db: Database, backend: str, seconds: int) -> None:
    """What is left, after thinning, of a backend that was busy for so long."""
    with db.write() as session:
        end, chance = int(now(session)), random.Random(backend)
        periods = [
            (step, start, step)
            for step, kept in KEPT.items()
            for start in range((end - min(kept, seconds)) // step * step, end, step)
        ]
        rows = [
            {"step": step, "start": start, "backend": backend, **state}
            for step, start, length in [*periods, (EVER, EVER, seconds)]
            for state in _states(start, length, chance)
        ]
        session.connection().execute(insert(Sample), rows)


def _states(start: int, length: int, chance: random.Random) -> Iterator[dict[str, Any]]:
    chat = 0.45 - 0.35 * math.cos(start / 86400 * math.tau) + chance.uniform(-0.05, 0.05)
    shares = {
        ("chat_active", True): 0.8 * chat,
        ("chat_active", False): 0.1 * chat,
        ("chat_slow", True): 0.1 * chat,
        ("pacing", True): 0.3 * (1 - chat),
        ("engine_full", True): 0.7 * (1 - chat),
    }
    if length == 1:
        shares = dict.fromkeys(chance.choices(list(shares), list(shares.values()), k=2), 0.5)
    for (reason, loaded), share in shares.items():
        seconds, beside_chat = share * length, reason.startswith("chat")
        sequences = loaded * (6 if beside_chat else 120)
        figures = dict.fromkeys(figures_of(Sample), 0.0) | {
            "seconds": seconds,
            "open_seconds": seconds * sequences,
            "output_tokens": seconds * sequences * 60,
            "input_tokens": seconds * sequences * 90,
            "answers": seconds * sequences / 4,
        }
        if beside_chat:
            figures |= {"chat_seconds": seconds, "chat_open_seconds": 30 * chat * seconds}
            for name, alone in (("ttft", 0.04 + 0.03 * chat), ("tpot", 0.008 + 0.003 * chat)):
                figures[f"{name}_count"] = seconds
                figures[f"{name}_sum"] = seconds * alone * (1 + loaded * chance.uniform(0.1, 0.2))
        yield {"reason": reason, "loaded": loaded, **figures}


if __name__ == "__main__":
    main()
