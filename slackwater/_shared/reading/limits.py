"""How much input the reader takes."""

from dataclasses import dataclass

# Large enough to hide the cost of a call, small enough to stay in the processor's cache.
CHUNK_BYTES = 256 * 1024
# In one request. Parsed, a line of nothing but `[],` takes thirty times its size.
MAX_CONTAINERS = 250_000


@dataclass(frozen=True, slots=True)
class ReadLimits:
    max_file_bytes: int = 20 * 1024**3
    """Holds for the file as sent, and again after unpacking."""
    max_requests: int = 10_000_000
    max_line_bytes: int = 32 * 1024**2
    """One request as UTF-8, however many lines it is printed on."""
    max_depth: int = 100
    """Objects and arrays inside each other, counting the request itself."""
