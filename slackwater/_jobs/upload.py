"""Sends a file. A large one goes in parts, so that a broken connection costs one part."""

import contextlib
import os
from typing import IO

from slackwater._http.connection import Connection, once
from slackwater._http.errors import SlackwaterError
from slackwater._jobs.progress import upload_bar

PART_BYTES = 16 << 20


def upload(connection: Connection, file: IO[bytes], filename: str) -> str:
    """Returns the id of the uploaded file."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size <= PART_BYTES:
        content, headers = file.read(), once()
        return connection.call(
            lambda api: api.files.create(
                file=(filename, content), purpose="batch", extra_headers=headers
            )
        ).id

    upload_id = connection.post(
        "/v1/uploads", bytes=size, filename=filename, mime_type="application/jsonl", purpose="batch"
    )["id"]
    part_ids = []
    with upload_bar(size) as bar:
        while part := file.read(PART_BYTES):
            part_ids.append(_send_part(connection, upload_id, part))
            bar.update(len(part))
    done = connection.post(f"/v1/uploads/{upload_id}/complete", part_ids=part_ids)
    return str(done["file"]["id"])


def _send_part(connection: Connection, upload_id: str, part: bytes) -> str:
    return connection.call(lambda api: api.uploads.parts.create(upload_id, data=part)).id


def discard(connection: Connection, file_id: str) -> None:
    # An upload expires by itself, so failing to delete it is not worth hiding another error.
    with contextlib.suppress(SlackwaterError):
        connection.call(lambda api: api.files.delete(file_id))
