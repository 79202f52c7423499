"""What tenants are told of a backend. Its address is for operators, and is its default name."""

from urllib.parse import urlsplit

from app.backends.models import Backend


def label(backend: Backend) -> str:
    """Its name, unless that gives its address away."""
    host = urlsplit(backend.url).hostname or ""
    return f"backend-{backend.id}" if host in backend.name.lower() else backend.name


def without_address(backend: Backend, text: str) -> str:
    """For a message that names the backend, or quotes the backend or its proxy."""
    parts = urlsplit(backend.url)
    for address in (backend.url, backend.name, parts.netloc, parts.hostname or ""):
        # A bare word, such as `vllm`, is more likely to be meant as a word.
        if "." in address or ":" in address:
            text = text.replace(address, label(backend))
    return text
