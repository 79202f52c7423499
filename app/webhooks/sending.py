"""One attempt to hand one event to a receiver."""

import errno
import socket
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address

import aiohttp

from app.webhooks.addresses import NOT_ALLOWED, Networks, is_allowed
from app.webhooks.models import WebhookEndpoint

# A receiver should accept first and work later. Meanwhile it holds one of a few worker slots.
TIMEOUT_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Message:
    id: str
    endpoint: WebhookEndpoint
    body: str
    moment: float
    """Of this attempt. A receiver refuses an old timestamp, so each attempt is signed anew."""


class Undelivered(Exception):
    """No reply came. The text says why, and is fit for the endpoint's owner to read."""


async def send(message: Message, allowed: Networks) -> int:
    """The receiver's status code. Its body is never read, and a redirect never followed."""
    connector = aiohttp.TCPConnector(socket_factory=partial(_guarded_socket, allowed))
    endpoint, body, timestamp = message.endpoint, message.body, int(message.moment)
    headers = {
        "Content-Type": "application/json",
        "User-Agent": "Slackwater",
        "webhook-id": message.id,
        "webhook-timestamp": str(timestamp),
        "webhook-signature": endpoint.signature(f"{message.id}.{timestamp}.{body}", timestamp),
    }
    timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
            session.post(endpoint.url, data=body, headers=headers, allow_redirects=False) as reply,
        ):
            return reply.status
    except TimeoutError as error:
        raise Undelivered(f"it did not answer within {TIMEOUT_SECONDS:g} s") from error
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise Undelivered(_cause(error)) from error


def _guarded_socket(allowed: Networks, target: aiohttp.AddrInfoType) -> socket.socket:
    """Judges the very address about to be dialled, so no second look-up can swap it."""
    family, kind, protocol, _, (host, *_) = target
    if not is_allowed(ip_address(host), allowed):
        raise PermissionError(errno.EACCES, NOT_ALLOWED)
    return socket.socket(family, kind, protocol)


def _cause(error: Exception) -> str:
    """In our own words: the library's would show addresses and what the other side sent."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "its TLS certificate or handshake is not valid"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name is not known"
    if isinstance(error, aiohttp.ClientConnectorError):
        return NOT_ALLOWED if error.strerror == NOT_ALLOWED else "it accepts no connection"
    return "it gave no HTTP reply"
