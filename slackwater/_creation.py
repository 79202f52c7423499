"""From a file of requests to a batch: a new one, or the one that already has its name."""

import hashlib
import json
from collections.abc import Mapping
from typing import IO

from slackwater._connection import Connection
from slackwater._errors import SlackwaterError
from slackwater._inputs import RequestFile
from slackwater._status import Status, metadata_of, parse_status
from slackwater._upload import discard, upload

# In a named batch's metadata: tells a script's second run from a different job of the same name.
DIGEST_KEY = "input_sha256"


def create_batch(
    connection: Connection,
    requests: RequestFile,
    *,
    endpoint: str | None,
    queue_class: str | None,
    name: str | None,
    completion_window: str,
    metadata: Mapping[str, str] | None,
    group_prefixes: bool,
    reuse_from: str | None = None,
) -> Status:
    metadata = {**(metadata or {}), **requests.metadata}
    if queue_class:
        metadata["queue_class"] = queue_class
    if name:
        digests = _digests(requests)
        metadata[DIGEST_KEY] = digests[0]
        if earlier := find_named(connection, name):
            is_same = metadata_of(earlier).get(DIGEST_KEY) in digests
            if not _gives_up_its_name(earlier):
                if not is_same:
                    raise _name_is_taken(earlier)
                return earlier
            if is_same and earlier.completed:
                reuse_from = reuse_from or earlier.id
    options = {"name": name, "group_prefixes": group_prefixes, "reuse_from": reuse_from}
    file_id = upload(connection, requests.file, requests.name)
    try:
        batch = connection.post(
            "/v1/batches",
            input_file_id=file_id,
            endpoint=endpoint,
            completion_window=completion_window,
            metadata=metadata or None,
            slackwater={key: value for key, value in options.items() if value} or None,
        )
    except SlackwaterError as error:
        if error.status_code and error.status_code < 500:  # refused, so nothing uses the upload
            discard(connection, file_id)
        raise
    return parse_status(batch)


def find_named(connection: Connection, name: str) -> Status | None:
    found = connection.get("/slackwater/v1/batches", name=name)["data"]
    return parse_status(found[0]) if found else None


def _gives_up_its_name(batch: Status) -> bool:
    return batch.state in ("cancelling", "cancelled") or (batch.done and not batch.total)


def _name_is_taken(earlier: Status) -> SlackwaterError:
    return SlackwaterError(
        f"The name {earlier.name!r} belongs to {earlier.id}, which has other requests. Choose "
        "another name, or rerun that batch to keep its answers for the rows that are the same.",
        409,
    )


def _digests(requests: RequestFile) -> list[str]:
    """The first is saved. Names from earlier releases have the last, which is of the bytes."""
    of_bytes = hashlib.file_digest(requests.file, "sha256").hexdigest()  # type: ignore[call-overload]
    return [_in_any_order(requests.file), of_bytes] if requests.is_ours else [of_bytes]


def _in_any_order(file: IO[bytes]) -> str:
    """It is the same whatever the order of the keywords that were added to each body."""
    digest = hashlib.sha256()
    file.seek(0)
    for line in filter(bytes.strip, file):
        request = json.loads(line)
        request["body"] = sorted(request["body"].items())
        digest.update(json.dumps(sorted(request.items())).encode())
    return digest.hexdigest()
