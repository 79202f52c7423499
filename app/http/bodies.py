"""A limit for the inference requests that are parsed on an event loop."""

from app.http.errors import ApiError

# Parsed, each value takes up to 80 bytes, and every other request waits meanwhile. Counting the
# marks in text too is quick, and no model's context holds as many.
_MAX_MARKS = 2_000_000


def check_value_count(raw: bytes) -> None:
    if len(raw) > _MAX_MARKS and sum(map(raw.count, b"[{,")) > _MAX_MARKS:
        message = f"The body has more than {_MAX_MARKS:,} opening brackets and commas."
        raise ApiError(413, message, code="too_many_values")
