"""Bounds on a workbook that someone uploaded, since openpyxl has none of its own."""

import zipfile
from collections import Counter
from functools import partial
from typing import IO, Any
from xml.parsers import expat

from slackwater._shared.tables.files import BadFile, TableFile

# A cell as Excel writes it has two elements in about 40 bytes, and a crafted one has one in 4.
_BYTES_PER_ELEMENT = 32
# Styles and lists of sheets become a tree of objects, some hundred times their size.
_LARGEST_WHOLE_PART_BYTES = 1 << 20
# For its size and for its rows. More means that many sheets share one part.
_MOST_READINGS = 2
_SCAN_BYTES = 1 << 20
# Each takes up to 600 bytes. Once a row or a shared text is read, only its own element stays.
_MOST_HELD_ELEMENTS = 400_000
_EMPTIED = {f"http://schemas.openxmlformats.org/spreadsheetml/2006/main {n}" for n in ("row", "si")}


class BoundedZip(zipfile.ZipFile):
    def __init__(self, content: IO[bytes], file: TableFile) -> None:
        super().__init__(content)
        self._upload, self._readings, self._elements = file, Counter[str](), 0
        if sum(entry.file_size for entry in self.infolist()) > file.max_bytes:
            raise self._too_large(f"unpacked, it has more than {file.max_bytes:,} bytes")

    def read(self, name: Any, pwd: bytes | None = None) -> bytes:
        if self.getinfo(name).file_size > _LARGEST_WHOLE_PART_BYTES:
            raise self._too_large(f"its {name} has more than {_LARGEST_WHOLE_PART_BYTES:,} bytes")
        return super().read(name, pwd)

    def open(self, name: Any, *args: Any, **kwargs: Any) -> IO[bytes]:
        self._readings[name] += 1
        # zipfile puts no bound on what one read of the other methods expands to.
        is_plain = self.getinfo(name).compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if self._readings[name] > _MOST_READINGS or not is_plain:
            raise BadFile(f"{self._upload.name} is not packed as a spreadsheet packs it.")
        if self._readings[name] == 1:
            with super().open(name) as part:
                self._scan(part, parse=self.getinfo(name).file_size > _LARGEST_WHOLE_PART_BYTES)
        return super().open(name, *args, **kwargs)

    def _scan(self, part: IO[bytes], parse: bool) -> None:
        """Counts its elements, and those that openpyxl would hold in memory at once."""
        held, held_before = 0, list[int]()

        def start(name: str, attributes: dict[str, str]) -> None:
            nonlocal held
            held += 1 + len(attributes) // 4
            held_before.append(held)
            if held > _MOST_HELD_ELEMENTS:
                raise self._too_large("it has too many rows, texts or formats")

        def end(name: str) -> None:
            nonlocal held
            before = held_before.pop()
            held = before if name in _EMPTIED else held

        parser = expat.ParserCreate(namespace_separator=" ")
        parser.StartElementHandler, parser.EndElementHandler = start, end
        for chunk in iter(partial(part.read, _SCAN_BYTES), b""):
            self._elements += chunk.count(b"<") - chunk.count(b"</")
            if self._elements > self._upload.max_bytes // _BYTES_PER_ELEMENT:
                raise self._too_large("it has too many cells")
            if len(chunk) == _SCAN_BYTES and b"<" not in chunk:
                raise self._too_large("it has a cell of over a megabyte")
            if parse:
                parser.Parse(chunk)

    def _too_large(self, cause: str) -> BadFile:
        return BadFile(
            f"{self._upload.name} is too large to upload: {cause}. Save the sheet as CSV, or use "
            "`slackwater submit`."
        )
