"""From a file of requests to a batch: a new one, or the one that already has its name."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from typing import IO

import tenacity

from slackwater._connection import Connection
from slackwater._errors import SlackwaterError
from slackwater._identity import Digest, canonical
from slackwater._inputs import RequestFile
from slackwater._rows import endpoint_of
from slackwater._status import Status, metadata_of, parse_status
from slackwater._tables.fingerprint import METADATA_KEY
from slackwater._threads import sleep
from slackwater._upload import discard, upload

# In a named batch's metadata: tells a script's second run from a different job of the same name.
DIGEST_KEY = "input_sha256"
_TRIES_FOR_A_NAME = 5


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
    # These two describe a batch's own requests, so they must not be copied from another's.
    metadata = {k: v for k, v in (metadata or {}).items() if k not in (METADATA_KEY, DIGEST_KEY)}
    metadata |= requests.metadata
    if queue_class:
        metadata["queue_class"] = queue_class
    if name:
        digests = _digests(requests)
        metadata[DIGEST_KEY] = digests[0]
    file_id: str | None = None

    def attach_or_create() -> Status:
        nonlocal file_id
        source = reuse_from
        if name and (earlier := find_named(connection, name)):
            is_same = metadata_of(earlier).get(DIGEST_KEY) in digests
            if not _gives_up_its_name(earlier):
                route = endpoint or _first_endpoint(requests.file)
                _require_same(connection, earlier, is_same, route)
                return earlier
            if is_same and earlier.completed and not source:
                source = earlier.id
        file_id = file_id or upload(connection, requests.file, requests.name)
        options = {"name": name, "group_prefixes": group_prefixes, "reuse_from": source}
        batch = connection.post(
            "/v1/batches",
            input_file_id=file_id,
            endpoint=endpoint,
            completion_window=completion_window,
            metadata=metadata or None,
            slackwater={key: value for key, value in options.items() if value} or None,
        )
        return parse_status(batch)

    # Between the look and the request, another caller may take the name or delete its holder.
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_race),
        stop=tenacity.stop_after_attempt(_TRIES_FOR_A_NAME if name else 1),
        sleep=sleep,
        reraise=True,
    )
    try:
        status = retrying(attach_or_create)
    except SlackwaterError as error:
        if file_id and error.status_code and error.status_code < 500:  # refused, so it is unused
            discard(connection, file_id)
        raise
    if file_id and file_id != status.batch["input_file_id"]:
        discard(connection, file_id)
    return status


def find_named(connection: Connection, name: str) -> Status | None:
    found = connection.get("/slackwater/v1/batches", name=name)["data"]
    return parse_status(found[0]) if found else None


class _NameIsTaken(SlackwaterError):
    pass


def _is_race(error: BaseException) -> bool:
    return type(error) is SlackwaterError and error.status_code in (404, 409)


def _gives_up_its_name(batch: Status) -> bool:
    return batch.state in ("cancelling", "cancelled") or (batch.done and not batch.total)


def _require_same(
    connection: Connection, earlier: Status, same_requests: bool, endpoint: str | None
) -> None:
    changes = ["which has other requests"]
    if same_requests:
        path = f"/slackwater/v1/batches/{earlier.id}/changes"
        changes = connection.get(path, endpoint=endpoint)["data"]
    if changes:
        raise _NameIsTaken(
            f"The name {earlier.name!r} belongs to {earlier.id}, {' and '.join(changes)}. Choose "
            "another name, or rerun that batch to keep the answers that still hold.",
            409,
        )


def _first_endpoint(file: IO[bytes]) -> str | None:
    from slackwater._reading import ANY_SIZE, read_values

    file.seek(0)
    with contextlib.closing(read_values(file, ANY_SIZE)) as values:
        first = next(values, None)
    with contextlib.suppress(ValueError, TypeError):
        return endpoint_of(first[1]) if isinstance(first, tuple) else None
    return None


def _digests(requests: RequestFile) -> list[str]:
    """The first is saved. Names from earlier releases have the last, which is of the bytes."""
    of_bytes = hashlib.file_digest(requests.file, "sha256").hexdigest()  # type: ignore[call-overload]
    if not requests.is_ours:
        return [of_bytes]
    digest = Digest()
    requests.file.seek(0)
    for request in map(json.loads, filter(bytes.strip, requests.file)):
        digest.add(sorted((request | {"body": canonical(request["body"])}).items()))
    return [str(digest), of_bytes]
