"""From the file's encoding to UTF-8 with one kind of line ending."""

import codecs
import io
import json
import re
from collections.abc import Iterator

from slackwater._reading.problems import Refusal
from slackwater._reading.unpacking import peek

_GB18030_MARK = "\ufeff".encode("gb18030")
_NOT_TEXT = re.compile(rb"(?i)[^{]*\x00|PAR1|%PDF|\s*<(!doctype|html|\?xml)")


def utf8_text(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The text with each CRLF and CR as LF. Neither can stand inside a JSON string."""
    head, chunks = peek(chunks)
    encoding = "gb18030" if head.startswith(_GB18030_MARK) else json.detect_encoding(head)
    if encoding == "utf-8" and _NOT_TEXT.match(head):
        message = "This is HTML, or binary data such as Parquet or Excel. Send JSONL."
        raise Refusal("invalid_file", message)
    # Latin-1 passes UTF-8 through as it is, so that the parser can name each line with a bad byte.
    source, target = ("latin-1", "latin-1") if "utf-8" in encoding else (encoding, "utf-8")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for text in codecs.iterdecode(chunks, source):
            yield newlines.decode(text).encode(target)
    except UnicodeDecodeError as error:
        # The text before the fault is still read, so that the problem gets its line.
        before = error.object[: error.start].decode(error.encoding)
        yield newlines.decode(before, final=True).encode()
        message = f"The file starts as {encoding.upper()}, but here it is not: {error.reason}."
        raise Refusal("invalid_encoding", message) from error
