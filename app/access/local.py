"""Tells a request from this machine from one that a web page or another host has sent."""

import ipaddress
import re

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9.-]+))(?::\d{1,5})?", re.I | re.ASCII)
_REMEDY = "Create a key with `slackwater keys create` to reach it from elsewhere."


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
    """Why a service without keys refuses a request with this address and these headers, if so."""
    if peer is None or not is_loopback(peer):
        foreign = "another machine"
    elif not (match := _AUTHORITY.fullmatch(host or "")) or not is_loopback(match[1] or match[2]):
        foreign = "a foreign Host"
    elif origin is not None and origin.lower() != f"http://{host}".lower():
        foreign = "a foreign Origin"
    else:
        return None
    return f"This service has no API keys, so it refuses requests from {foreign}. {_REMEDY}"
