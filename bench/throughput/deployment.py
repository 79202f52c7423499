"""A private `slackwater serve` that starts empty, and a user's calls to it."""

import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import click
from openai import ConflictError, OpenAI
from sqlalchemy import MetaData, func, inspect, select

from app.infra.db import Database
from app.infra.storage import Storage
from app.settings import Settings
from bench.processes import free_port, running, slackwater
from bench.throughput import usage
from bench.throughput.inputs import Input

_SERVERS = ("SLACKWATER_DATABASE_URL", "SLACKWATER_REDIS_URL", "SLACKWATER_STORAGE_URL")
_POLL_SECONDS = 0.2
# A batch that has not moved for so long is reported, and not waited for.
_PATIENCE_SECONDS = 300.0


@dataclass(frozen=True, slots=True)
class Run:
    """One file, from upload to download."""

    seconds: dict[str, float]
    """By stage."""
    result_bytes: int

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


class Deployment:
    def __init__(self, url: str, pid: int, database: str) -> None:
        self.url, self._pid, self._database = url, pid, database
        self.client = OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def upload(self, path: Path) -> str:
        with path.open("rb") as content:
            return self.client.files.create(file=content, purpose="batch").id

    def create(self, file_id: str, source: Input) -> str:
        return self.client.batches.create(
            input_file_id=file_id, endpoint=source.endpoint, completion_window="24h"
        ).id

    def cancel(self, batch_id: str) -> None:
        """Unless it has just ended."""
        with suppress(ConflictError):
            self.client.batches.cancel(batch_id)

    def wait_out(self, batch_id: str, *statuses: str) -> None:
        seen, deadline = None, 0.0
        while (batch := self.client.batches.retrieve(batch_id)).status in statuses:
            if seen != (progress := (batch.status, batch.request_counts)):
                seen, deadline = progress, time.monotonic() + _PATIENCE_SECONDS
            elif batch.status == "in_progress" and time.monotonic() > deadline:
                raise click.ClickException(f"The batch is stuck: {batch.to_json()}")
            time.sleep(_POLL_SECONDS)
        if batch.status not in ("in_progress", "finalizing", "completed"):
            raise click.ClickException(f"The batch is {batch.status}: {batch.errors}")

    def finish(self, batch_id: str, source: Input) -> int:
        """Wait, and download an answer to every line. Returns their size."""
        self.wait_out(batch_id, "validating", "in_progress", "finalizing")
        batch, lines, size = self.client.batches.retrieve(batch_id), 0, 0
        if batch.output_file_id:
            with self.client.files.with_streaming_response.content(batch.output_file_id) as reply:
                for chunk in reply.iter_bytes():
                    lines, size = lines + chunk.count(b"\n"), size + len(chunk)
        if lines != source.lines:
            raise click.ClickException(
                f"{source.lines:,} lines went in, and {lines:,} came out: {batch.to_json()}"
            )
        return size

    def run(self, path: Path, source: Input) -> Run:
        marks = [time.monotonic()]
        batch_id = self.create(self.upload(path), source)
        marks.append(time.monotonic())
        for status in (statuses := ("validating", "in_progress", "finalizing")):
            self.wait_out(batch_id, status)
            marks.append(time.monotonic())
        size = self.finish(batch_id, source)
        marks.append(time.monotonic())
        stages = zip(("upload", *statuses, "download"), marks, marks[1:], strict=False)
        return Run({stage: end - start for stage, start, end in stages}, size)

    def each_process(self, measure: Callable[[int], float]) -> dict[int, float]:
        return {pid: measure(pid) for pid in usage.family(self._pid)}

    def cpu_seconds(self) -> float:
        return sum(self.each_process(usage.cpu_seconds).values())

    def rows(self) -> dict[str, int]:
        with closing(Database(self._database)) as db, db.engine.connect() as connection:
            (schema := MetaData()).reflect(connection)
            return {
                name: connection.scalars(select(func.count()).select_from(table)).one()
                for name, table in schema.tables.items()
            }


@contextmanager
def deployed(folder: Path, backends: Sequence[str], scaled_out: bool) -> Iterator[Deployment]:
    data, port = folder / f"data-{secrets.token_hex(4)}", free_port()
    url, flags = f"http://127.0.0.1:{port}", [f"--backend={backend}" for backend in backends]
    serve = slackwater("serve", *flags, "--data-dir", data, "--port", port)
    with (
        _borrowed_servers(scaled_out) as servers,
        running(serve, folder / "service.log", f"{url}/readyz", servers) as process,
    ):
        settings = Settings(data_dir=data, database_url=servers.get(_SERVERS[0]))
        deployment = Deployment(url, process.pid, settings.database)
        with deployment.client:
            yield deployment


@contextmanager
def _borrowed_servers(scaled_out: bool) -> Iterator[dict[str, str]]:
    """The variables that name them. They are found empty, and left so."""
    if not scaled_out:
        yield {}
        return
    if missing := [name for name in _SERVERS if not os.environ.get(name)]:
        raise click.UsageError(f"--scaled-out needs {', '.join(missing)}.")
    database, redis, storage = (os.environ[name] for name in _SERVERS)
    folder = f"bench-{secrets.token_hex(4)}"
    with closing(Database(database)) as db:
        if inspect(db.engine).get_table_names():
            raise click.UsageError(
                f"The database in {_SERVERS[0]} has tables. The benchmark needs an empty one, "
                "since it fills it with simulated answers and then drops all that is in it."
            )
        try:
            urls = database, redis, f"{storage.rstrip('/')}/{folder}"
            yield dict(zip(_SERVERS, urls, strict=True))
        finally:
            (schema := MetaData()).reflect(db.engine)
            schema.drop_all(db.engine)
            Storage(storage).delete_folder(folder)
