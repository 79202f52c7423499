"""Whom to trust for a backend. Every connection to one takes its context from here."""

import functools
import re
import ssl
from typing import Any

from app.backends.models import Backend

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")


def certificates_in(text: str) -> str:
    """Only the certificates of a PEM file, which may hold a private key too."""
    pem = "".join(f"{found}\n" for found in _CERTIFICATE.findall(text))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError):
        raise ValueError("it holds no certificate in PEM form") from None
    return pem


def tls_context(backend: Backend) -> ssl.SSLContext:
    """For aiohttp's `ssl`. It is shared, so that connections can be."""
    if not backend.url.startswith("https:"):
        return _UNUSED
    return _context(backend.ca, backend.server_name)


class _Context(ssl.SSLContext):
    """Asks for, and verifies, the group's name when a replica is called by its address."""

    server_name: str | None = None

    def wrap_bio(self, *args: Any, **options: Any) -> ssl.SSLObject:
        return super().wrap_bio(*args, **self._named(options))

    def wrap_socket(self, *args: Any, **options: Any) -> ssl.SSLSocket:
        return super().wrap_socket(*args, **self._named(options))

    def _named(self, options: dict[str, Any]) -> dict[str, Any]:
        return {**options, "server_hostname": self.server_name} if self.server_name else options


# Loading the system's certificates takes a while, and plain HTTP needs none.
_UNUSED = _Context(ssl.PROTOCOL_TLS_CLIENT)


@functools.lru_cache(maxsize=256)
def _context(ca: str | None, server_name: str | None) -> ssl.SSLContext:
    context = _Context(ssl.PROTOCOL_TLS_CLIENT)
    context.server_name = server_name
    if ca:
        context.load_verify_locations(cadata=ca)
    else:
        context.load_default_certs()
    return context
