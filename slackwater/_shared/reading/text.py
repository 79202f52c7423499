"""UTF-8 with one kind of line ending."""

import io
import re
from collections.abc import Iterator

from slackwater._shared.reading.problems import Refusal
from slackwater._shared.reading.unpacking import peek

_NOT_TEXT = re.compile(rb"(?i)[^{]*\x00|PAR1|%PDF|\s*<(!doctype|html|\?xml)")


def utf8_text(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The text with each CRLF and CR as LF. Neither can stand inside a JSON string."""
    head, chunks = peek(chunks)
    if 0 in head[:4]:
        raise Refusal(
            "invalid_encoding", "This is not UTF-8, but perhaps UTF-16. Save it as UTF-8."
        )
    if _NOT_TEXT.match(head):
        message = "This is HTML, or binary data such as Parquet or Excel. Send JSONL."
        raise Refusal("invalid_file", message)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for chunk in chunks:
        # Latin-1 passes bytes through as they are, so the parser can name each line with a bad one.
        yield newlines.decode(chunk.decode("latin-1")).encode("latin-1")
