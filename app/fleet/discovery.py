"""Following the addresses behind a DNS name, as for a headless service of Kubernetes."""

import logging
import socket
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from sqlalchemy.orm import Session

from app.backends.addresses import REPLICA_MARK, replica_url
from app.backends.models import Backend, Group
from app.backends.repository import list_backends, list_groups
from app.fleet.registry import Roster, forget
from app.infra.db import Database, now

log = logging.getLogger(__name__)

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
    return sorted({address for address in addresses if ":" not in address} or addresses)


def discover(db: Database, resolver: Callable[[str], list[str]] = resolve) -> None:
    """Look each group up, and write only what has changed. Any number may do so at once."""
    with db.read() as session:
        groups = list_groups(session)
    for group in groups:
        host = urlsplit(group.url).hostname or ""
        try:
            listed = {replica_url(group.url, address): address for address in resolver(host)}
            problem = None if listed else f"{host} has no addresses"
        except OSError as error:
            # The replicas stay as they are: DNS being down does not make them so.
            listed, problem = None, f"{host} could not be looked up: {error.strerror or error}"
        with db.read() as session:
            changes = _changes(group, listed, list_backends(session), now(session))
        if any(changes) or problem != group.problem:
            with db.write() as session:
                _apply(session, group, listed, problem)


def _changes(
    group: Group, listed: dict[str, str] | None, backends: Sequence[Backend], moment: float
) -> tuple[list[str], list[Backend]]:
    """The addresses to add, and the replicas that must leave, return or be forgotten."""
    if listed is None:
        return [], []
    # An address that is a backend already, in its own right or of another group, stays so.
    known = {backend.url for backend in backends}
    outdated = [
        replica
        for replica in backends
        if replica.group_name == group.name
        if (replica.url in listed) != (replica.missing_since is None)
        or moment - (replica.missing_since or moment) > _FORGET_AFTER_SECONDS
    ]
    return [address for url, address in listed.items() if url not in known], outdated


def _apply(
    session: Session, asked: Group, listed: dict[str, str] | None, problem: str | None
) -> None:
    roster, moment = Roster.lock(session), now(session)
    group = next((g for g in roster.groups if (g.name, g.url) == (asked.name, asked.url)), None)
    if group is None:
        return
    if problem and problem != group.problem:
        log.warning("%s", problem)
    joining, outdated = _changes(group, listed, roster.backends, moment)
    for replica in outdated:
        if replica.missing_since is None:
            replica.missing_since = moment
            log.info("%s has left DNS, and is being drained", replica.name)
        elif replica.url in (listed or ()):
            replica.missing_since, replica.ramp_from = None, moment
            log.info("%s is back in DNS", replica.name)
        else:
            forget(session, replica)
    for address in joining:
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
    group.problem = problem
    group.looked_up |= listed is not None
