"""From a file as someone saved it to its JSON values, for the service and the SDK alike.

Bytes pass through three stages, each in bounded memory: `unpacking` (compression, archives),
`text` (encodings, line endings) and `framing` (where each value starts and ends).
"""

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Protocol

from slackwater._shared.reading.framing import Framer, Row
from slackwater._shared.reading.limits import CHUNK_BYTES, ReadLimits
from slackwater._shared.reading.problems import InputProblem
from slackwater._shared.reading.text import utf8_text
from slackwater._shared.reading.unpacking import unpacked

__all__ = ["ANY_SIZE", "CHUNK_BYTES", "InputProblem", "ReadLimits", "Readable", "read_values"]

# In the SDK, sizes are for the service to refuse, whose operator may have raised them.
ANY_SIZE = ReadLimits(max_file_bytes=sys.maxsize, max_line_bytes=sys.maxsize)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def read_values(
    stream: Readable,
    limits: ReadLimits,
    scratch: Path | None = None,
    on_progress: Callable[[int], None] = lambda _: None,
) -> Generator[Row | InputProblem, None, None]:
    """Each value with its line, and each problem, in file order. Content never raises.

    `on_progress` is told the unpacked size so far, even where no value comes. It may raise.
    """
    size = 0

    def reported(chunks: Iterator[bytes], counts: bool) -> Iterator[bytes]:
        nonlocal size
        for chunk in chunks:
            size += len(chunk) * counts
            on_progress(size)
            yield chunk

    # obstore returns a buffer of its own, and not bytes.
    packed = reported(iter(lambda: bytes(stream.read(CHUNK_BYTES)), b""), counts=False)
    with closing(unpacked(packed, limits.max_file_bytes, scratch)) as content:
        yield from Framer(utf8_text(reported(content, counts=True)), limits).rows()
