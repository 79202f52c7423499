"""Sends a file. A large one goes in parts, so that a broken connection costs one part."""

import contextlib
import os
from typing import IO, Any

from slackwater._http.connection import Connection
from slackwater._http.errors import SlackwaterError
from slackwater._jobs.progress import upload_bar

PART_BYTES = 16 << 20


def upload(connection: Connection, file: IO[bytes], filename: str) -> Any:
    """Returns the id of the uploaded file."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size <= PART_BYTES:
        whole = {"file": (filename, file.read())}
        return connection.send("POST", "/v1/files", data={"purpose": "batch"}, files=whole)["id"]

    started = connection.post(
        "/v1/uploads", bytes=size, filename=filename, mime_type="application/jsonl", purpose="batch"
    )
    path, part_ids = f"/v1/uploads/{started['id']}", []
    with upload_bar(size) as bar:
        while part := file.read(PART_BYTES):
            part_ids.append(connection.send("POST", f"{path}/parts", files={"data": part})["id"])
            bar.update(len(part))
    return connection.post(f"{path}/complete", part_ids=part_ids)["file"]["id"]


def discard(connection: Connection, file_id: str) -> None:
    # An upload expires by itself, so failing to delete it is not worth hiding another error.
    with contextlib.suppress(SlackwaterError):
        connection.send("DELETE", f"/v1/files/{file_id}")
