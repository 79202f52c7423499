"""Following the addresses behind a DNS name, as for a headless service of Kubernetes."""

import logging
import socket
from collections.abc import Callable, Sequence
from functools import partial
from urllib.parse import urlsplit

from sqlalchemy.orm import Session

from app.backends.addresses import REPLICA_MARK, replica_url
from app.backends.models import Backend, Group
from app.backends.repository import list_backends, list_groups
from app.fleet.registry import Roster, forget
from app.infra.db import Database, now

log = logging.getLogger(__name__)

Resolver = Callable[[str], list[str]]

# A pod that restarts leaves DNS while it loads its model, and comes back at the same address.
_FORGET_AFTER_SECONDS = 600.0
_NO_SUCH_NAME = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))


def resolve(host: str) -> list[str]:
    """Empty if DNS says that there is no address. Raises `OSError` if it does not say."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in _NO_SUCH_NAME:
            return []
        raise
    except UnicodeError:
        return []
    addresses = {str(entry[4][0]) for entry in found}
    # A server with an address of each kind must not be taken for two.
    return sorted({one for one in addresses if ":" not in one} or addresses)


def discover(db: Database, resolver: Resolver = resolve) -> None:
    """Look each group up, and write only what has changed. Any number may do so at once."""
    with db.read() as session:
        groups = list_groups(session)
    for group in groups:
        host = urlsplit(group.url).hostname or ""
        addresses: list[str] | None
        try:
            addresses = resolver(host)
            problem = None if addresses else f"{host} has no addresses"
        except OSError as error:
            # The replicas stay as they are: DNS being down does not make them so.
            addresses, problem = None, f"{host} could not be looked up: {error.strerror or error}"
        with db.read() as session:
            steps = _steps(group, addresses, list_backends(session), now(session))
        if steps or problem != group.problem:
            with db.write() as session:
                _apply(session, group, addresses, problem)


def _apply(
    session: Session, asked: Group, addresses: list[str] | None, problem: str | None
) -> None:
    roster = Roster.lock(session)
    group = next((g for g in roster.groups if (g.name, g.url) == (asked.name, asked.url)), None)
    if group is None:
        return
    if problem and problem != group.problem:
        log.warning("%s", problem)
    for step in _steps(group, addresses, roster.backends, now(session)):
        step(session)
    group.problem = problem
    group.looked_up |= addresses is not None


def _steps(
    group: Group, addresses: list[str] | None, backends: Sequence[Backend], moment: float
) -> list[Callable[[Session], None]]:
    """What would make the rows agree with DNS."""
    if addresses is None:
        return []
    listed = {replica_url(group.url, address): address for address in addresses}
    steps: list[Callable[[Session], None]] = []
    for backend in backends:
        # An address that is a backend already, in its own right or of another group, stays so.
        present = listed.pop(backend.url, None) is not None
        if backend.group_name != group.name:
            continue
        if present != (backend.missing_since is None):
            steps.append(partial(_return if present else _leave, backend, moment))
        elif moment - (backend.missing_since or moment) > _FORGET_AFTER_SECONDS:
            steps.append(partial(forget, target=backend))
    return steps + [partial(_join, group, address, moment) for address in listed.values()]


def _join(group: Group, address: str, moment: float, session: Session) -> None:
    replica = Backend(
        name=f"{group.name}{REPLICA_MARK}{address}",
        url=replica_url(group.url, address),
        group_name=group.name,
        server_name=urlsplit(group.url).hostname,
        credential=group.credential,
        ca=group.ca,
        ramp_from=moment if group.looked_up else None,
    )
    replica.set_stops(group.stops)
    session.add(replica)
    log.info("%s has joined", replica.name)


def _leave(replica: Backend, moment: float, _: Session) -> None:
    replica.missing_since = moment
    log.info("%s has left DNS, and is being drained", replica.name)


def _return(replica: Backend, moment: float, _: Session) -> None:
    replica.missing_since, replica.ramp_from = None, moment
    log.info("%s is back in DNS", replica.name)
