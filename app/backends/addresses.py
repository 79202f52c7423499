"""The forms that `--backend` takes."""

import re
from urllib.parse import urlsplit

DNS = "dns+"
REPLICA_MARK = "@"
"""Between a group's name and an address. No name that an operator gives can have it."""


def parse_address(address: str) -> tuple[str, str]:
    """The name and root of `[NAME=]URL`. The name defaults to the URL without its scheme."""
    named = re.fullmatch(r"([\w.-]+)=(.*)", address)
    url = named[2] if named else address
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError(
            "a backend's URL takes no credentials or query: "
            "put its key in SLACKWATER_BACKEND_API_KEY"
        )
    scheme = parts.scheme.removeprefix(DNS)
    if scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{url!r} is not a URL such as http://localhost:8000")
    location = parts.netloc + parts.path.rstrip("/").removesuffix("/v1")
    name = named[1] if named else location.replace(REPLICA_MARK, "_")
    return name, f"{parts.scheme}://{location}"


def replica_url(group_url: str, address: str) -> str:
    parts = urlsplit(group_url.removeprefix(DNS))
    host = f"[{address}]" if ":" in address else address
    return parts._replace(netloc=f"{host}:{parts.port}" if parts.port else host).geturl()


def names_of(backend: str) -> tuple[str, str]:
    """Its own name and its group's, which are the same if it has no group."""
    return backend, backend.partition(REPLICA_MARK)[0]


def is_chosen(backend: str, choice: str | None) -> bool:
    """`choice` names a backend or a group. None chooses every backend."""
    return choice is None or choice in names_of(backend)
