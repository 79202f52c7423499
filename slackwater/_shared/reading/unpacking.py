"""Compression and archives, recognised by their first bytes and never by a name."""

import bz2
import io
import lzma
import re
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from slackwater._shared.reading.limits import CHUNK_BYTES
from slackwater._shared.reading.problems import Refusal, quoted

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# A .tar.gz that a transfer compressed once more has three layers. An archive can hold itself.
_MAX_LAYERS = 4
_MAX_ENTRIES = 1000
_HEAD_BYTES = 512
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b|\x78[\x01\x9c\xda]": partial(zlib.decompressobj, zlib.MAX_WBITS | 32),
    rb"BZh[1-9]": bz2.BZ2Decompressor,
    # This is enough memory for `xz -9`, and what zstd allows itself by default.
    rb"\xfd7zXZ\x00|\x5d\x00\x00": partial(lzma.LZMADecompressor, memlimit=128 * 1024**2),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.ZstdDecompressor,
}
_ARCHIVE = re.compile(rb"(?s)(?P<zip>PK\x03\x04|PK\x05\x06)|.{257}ustar(  )?\x00")
_DESKTOP_LITTER = re.compile(r"(^|/)(__MACOSX/|(\._[^/]*|\.DS_Store|Thumbs\.db|desktop\.ini)$)")


def unpacked(
    chunks: Iterator[bytes], max_bytes: int, scratch: Path | None, depth: int = 0
) -> Generator[bytes, None, None]:
    """The content inside every layer of packing. No layer may be larger than `max_bytes`."""
    if depth > _MAX_LAYERS:
        raise Refusal("invalid_file", f"The file is packed more than {_MAX_LAYERS} times over.")
    head, chunks = peek(_at_most(chunks, max_bytes, "Unpacked, the file" if depth else "The file"))
    if magic := next((magic for magic in _DECOMPRESSORS if re.match(magic, head)), None):
        inner = _decompressed(chunks, _DECOMPRESSORS[magic])
    elif archive := _ARCHIVE.match(head):
        inner = _extracted(chunks, _open_zip if archive["zip"] else _open_tar, scratch)
    else:
        yield from chunks
        return
    with closing(inner):
        yield from unpacked(inner, max_bytes, scratch, depth + 1)


def peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first bytes, and the chunks as if none had been taken."""
    taken = b""
    while len(taken) < _HEAD_BYTES and (chunk := next(chunks, None)) is not None:
        taken += chunk
    return taken[:_HEAD_BYTES], chain([taken], chunks)


def _at_most(chunks: Iterator[bytes], max_bytes: int, subject: str) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        if (size := size + len(chunk)) > max_bytes:
            message = f"{subject} is larger than the limit of {max_bytes:,} bytes. Split it."
            raise Refusal("file_too_large", message)
        yield chunk


def _decompressed(
    chunks: Iterator[bytes], start: Callable[[], Any]
) -> Generator[bytes, None, None]:
    """`bz2.open` and `lzma.open` will not do: they silently drop what follows a good stream."""
    stream, output = start(), b""
    for data in chunks:
        # Zeros between streams are padding to a block size.
        while (data := data.lstrip(b"\0")) if stream.eof else (data or output):
            stream = start() if stream.eof else stream
            try:
                output = stream.decompress(data, CHUNK_BYTES)
            except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                raise Refusal("invalid_file", f"The file cannot be unpacked: {error}.") from error
            yield output
            # Only zlib hands back the input that it has not used yet.
            data = stream.unused_data if stream.eof else getattr(stream, "unconsumed_tail", b"")
    if not stream.eof:
        raise Refusal("invalid_file", "The compressed data ends early: the file was cut short.")


class _SmallReads(io.BufferedRandom):
    """Both libraries load an index or a header whole, at whatever size the archive claims."""

    def read(self, size: int | None = -1, /) -> bytes:
        most = 4 * CHUNK_BYTES
        data = super().read(size if size is not None and 0 <= size <= most else most + 1)
        if len(data) > most:
            raise ValueError("its index is too large for an archive of one file")
        return data


def _extracted(
    chunks: Iterator[bytes], open_file: Callable[[IO[bytes]], IO[bytes]], scratch: Path | None
) -> Generator[bytes, None, None]:
    """The archive goes to disk first, since what it holds is known only at its end."""
    with tempfile.TemporaryFile(dir=scratch, buffering=0) as raw, _SmallReads(raw) as copy:
        copy.writelines(chunks)
        copy.seek(0)
        try:
            with open_file(copy) as content:
                yield from iter(partial(content.read, CHUNK_BYTES), b"")
        except Refusal:
            raise
        except Exception as error:  # A damaged header can make either library raise anything.
            message = f"The archive cannot be read: {quoted(str(error))}."
            raise Refusal("invalid_file", message) from error


def _open_zip(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    if "[Content_Types].xml" in archive.namelist():
        raise Refusal("invalid_file", "This is an Office document. Save the requests as JSONL.")
    name = _only([name for name in archive.namelist() if not name.endswith("/")])
    # zipfile puts no bound on what one read of the other methods expands to.
    if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it uses another method than deflate; pack it with gzip")
    return archive.open(name)


def _open_tar(file: IO[bytes]) -> IO[bytes]:
    archive = tarfile.TarFile(fileobj=file)
    archive.ignore_zeros = True  # A second archive after the first must be seen too.
    entries = list(islice(archive, _MAX_ENTRIES + 1))
    if len(entries) > _MAX_ENTRIES:
        raise ValueError(f"it has more than {_MAX_ENTRIES} entries")
    name = _only([entry.name for entry in entries if entry.isfile()])
    content = archive.extractfile(next(e for e in entries if e.isfile() and e.name == name))
    assert content, "a regular file always has content"
    return content


def _only(names: list[str]) -> str:
    files = [name for name in names if not _DESKTOP_LITTER.search(name)]
    if len(files) == 1:
        return files[0]
    listed = f" ({', '.join(map(quoted, files[:5]))})" if files else ""
    raise Refusal("invalid_file", f"The archive holds {len(files)} files{listed}, not exactly one.")
