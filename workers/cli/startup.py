"""What `serve` and `run` do before they start any process."""

import fcntl
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from app.access.auth import check_listen
from app.access.caller import LOCAL_CALLER
from app.backends.repository import list_backends, list_groups
from app.fleet import controls, registry
from app.fleet.discovery import discover
from app.infra.data_folder import prepare_data_folder
from app.infra.private import check_owner, private_file
from app.infra.services import Services
from app.ledger import leases
from app.settings import Settings
from workers.cli.contract import apply_at_start
from workers.cli.options import opened

log = logging.getLogger(__name__)

# The children of a service that was killed hold its lock for a moment longer.
_LOCK_WAIT_SECONDS = 3.0


@contextmanager
def prepared(
    settings: Settings, addresses: Sequence[str], contract: Path | None, *, hold: bool = False
) -> Iterator[int]:
    """Own the data folder, migrate, and apply what the flags say. Gives the number of backends."""
    with _locked(settings.data_dir):
        with opened(settings, upgrade=True) as services:
            check_listen(services, settings.host)
            register_all(services, addresses)
            if hold:
                with services.db.write() as session:
                    controls.hold(session, LOCAL_CALLER, None)
                log.info("Batch work is on hold until `slackwater release`")
            if contract:
                apply_at_start(services, contract)
            if settings.database_url is None:
                leases.end_all(services.db)
            with services.db.read() as session:
                backends, groups = list_backends(session), list_groups(session)
        if not backends and not groups:
            raise click.UsageError("Name a vLLM server: --backend http://localhost:8000")
        for backend in backends:
            log.info("Backend %s is at %s", backend.name, backend.url)
        yield len(backends)


def register_all(services: Services, addresses: Sequence[str]) -> None:
    for address in addresses:
        registry.register(services.db, address)
    discover(services.db)


@contextmanager
def _locked(data_dir: Path) -> Iterator[None]:
    try:
        prepare_data_folder(data_dir)
        check_owner(data_dir)
        private_file(data_dir / "lock")
        lock = (data_dir / "lock").open("w")
    except OSError as error:
        raise click.ClickException(f"Cannot use the data folder: {error}") from error
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    with lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise click.ClickException(
                        f"Slackwater is already running in {data_dir}. "
                        "Stop it, or give this one another --data-dir."
                    ) from None
                time.sleep(0.05)
        yield
