"""From a cell that the prompt marks as an image to a URL that the engine can load."""

import base64
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slackwater._shared.extras import require
from slackwater._shared.tables.cells import plain
from slackwater._shared.tables.places import Local, place_of

# As base64, this fills what a request may have by default.
_LARGEST_IMAGE_BYTES = 24 << 20
_SIGNATURE = re.compile(
    rb"(?s)(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)"
    rb"|(?P<webp>RIFF....WEBP)|(?P<bmp>BM....\0\0\0\0)|(?P<tiff>II\*\0|MM\0\*)"
)


def image_urls(cell: Any) -> list[str]:
    """One for each image in the cell, which may be empty or hold a list."""
    cell = plain(cell)
    if isinstance(cell, list | tuple):
        return [url for item in cell for url in image_urls(item)]
    if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path"}:  # as `datasets` keeps one
        return image_urls(cell.get("bytes") or cell.get("path"))
    if cell is None or (isinstance(cell, str | bytes) and not cell.strip()):
        return []
    if isinstance(cell, str) and re.match(r"(?i)data:image/|https?://", cell):
        return [cell]  # The contract decides whether the engine may fetch it.
    content = _content(cell)
    # This also keeps a cell from sending any other file of this machine.
    if not (signature := _SIGNATURE.match(content)):
        raise ValueError(f"{cell!r:.80} is not a PNG, JPEG, GIF, WebP, BMP or TIFF image")
    if len(content) > _LARGEST_IMAGE_BYTES:
        raise ValueError(f"the image is larger than {_LARGEST_IMAGE_BYTES >> 20} MB")
    return [f"data:image/{signature.lastgroup};base64,{base64.b64encode(content).decode()}"]


def _content(cell: Any) -> bytes:
    if isinstance(cell, bytes | bytearray | memoryview):
        return bytes(cell)
    if isinstance(cell, str | os.PathLike):
        place = place_of(cell, shared=True)
        # A pipe or a device might never end.
        if isinstance(place, Local) and not Path(place.path).is_file():
            raise ValueError(f"there is no file {place.path!r:.200}")
        with place.open(place.path) as file:
            return file.read(_LARGEST_IMAGE_BYTES + 1)
    if hasattr(cell, "getbands"):
        # Otherwise a camera's note that the picture is on its side would be lost.
        image = require("PIL.ImageOps").exif_transpose(cell)
    elif hasattr(cell, "__array_interface__"):
        image = require("PIL.Image").fromarray(cell)
    else:
        raise ValueError(f"it holds {type(cell).__name__}, and not an image, bytes or a path")
    mode = "RGBA" if image.has_transparency_data else "RGB"
    image.convert(mode).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()
