"""Tells a request of the user who started the service from anyone else's, or a web page's."""

import ipaddress
import re
from collections.abc import Mapping

from app.access.peers import Peer
from app.http.errors import ApiError

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9.-]+))(?::\d{1,5})?", re.I | re.ASCII)
# The connection of a proxy says nothing of who is behind it.
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP")


def is_loopback(host: str) -> bool:
    """Goes by the spelling alone. Whoever owns a name can make it resolve to loopback."""
    if host.lower() == "localhost":
        return True
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def foreign_cause(peer: str | None, host: str | None, origin: str | None) -> str | None:
    """What is foreign about a request with this address and these headers, if anything."""
    if peer is None or not is_loopback(peer):
        return "another machine"
    if not (match := _AUTHORITY.fullmatch(host or "")) or not is_loopback(match[1] or match[2]):
        return "a foreign Host"
    if origin is not None and origin.lower() != f"http://{host}".lower():
        return "a foreign Origin"
    return None


def keyless_refusal(peer: Peer, headers: Mapping[str, str]) -> ApiError | None:
    """What a service without keys answers to this request, unless it serves it."""
    cause = foreign_cause(peer.host, headers.get("Host"), headers.get("Origin"))
    if cause is None and any(name in headers for name in _PROXY_HEADERS):
        cause = "a proxy"
    if cause is None and not peer.is_this_user:
        cause = "anyone who is not known to be the user who started it"
    if cause is None:
        return None
    message = (
        f"This service has no API keys, so it refuses requests from {cause}. To serve others, "
        "create a key with `slackwater keys create`, or set SLACKWATER_OPERATOR_KEY."
    )
    return ApiError(403, message, code="foreign_request")
