"""From a file of requests to a batch: a new one, or the one that already has its name."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Mapping
from datetime import datetime
from typing import IO

import tenacity

from slackwater._http.connection import Connection
from slackwater._http.errors import SlackwaterError
from slackwater._http.threads import sleep
from slackwater._jobs.deadline import as_sent, window_for
from slackwater._jobs.upload import discard, upload
from slackwater._shared.requests.identity import Digest, canonical
from slackwater._shared.requests.inputs import RequestFile
from slackwater._shared.requests.rows import endpoint_of
from slackwater._shared.results.status import Status, is_total_loss, metadata_of, parse_status
from slackwater._shared.tables.fingerprint import METADATA_KEY
from slackwater._shared.text import local_time

log = logging.getLogger("slackwater")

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
    completion_window: str | None,
    deadline: datetime | None,
    metadata: Mapping[str, str] | None,
    group_prefixes: bool,
    validate_answers: bool,
    reuse_from: str | None = None,
) -> Status:
    # These two describe a batch's own requests, so they must not be copied from another's.
    metadata = {k: v for k, v in (metadata or {}).items() if k not in (METADATA_KEY, DIGEST_KEY)}
    metadata |= requests.metadata
    if queue_class:
        metadata["queue_class"] = queue_class
    if deadline and "deadline" in metadata:
        raise ValueError("Give the deadline once: it is also in the metadata.")
    if name:
        digests = _digests(requests)
        metadata[DIGEST_KEY] = digests[0]
    file_id: str | None = None

    def attach_or_create() -> Status:
        nonlocal file_id
        source, replaced, changes = reuse_from, None, []
        if name and (earlier := find_named(connection, name)):
            is_same = metadata_of(earlier).get(DIGEST_KEY) in digests
            if _gives_up_its_name(earlier):
                source = source or (earlier.id if is_same and earlier.completed else None)
            else:
                route = endpoint or _first_endpoint(requests.file)
                if not (changes := _changes(connection, earlier, is_same, route)):
                    return _attached(earlier)
                _require_ended(earlier, changes)
                replaced = earlier.id
        # Only now, so that a script can still attach once its deadline has passed.
        due = {"deadline": as_sent(deadline)} if deadline else {}
        file_id = file_id or upload(connection, requests.file, requests.name)
        options = {
            "name": name,
            "replaces": replaced,
            "group_prefixes": group_prefixes,
            "validate_answers": validate_answers,
            "reuse_from": source,
        }
        batch = connection.post(
            "/v1/batches",
            input_file_id=file_id,
            endpoint=endpoint,
            completion_window=completion_window or window_for(deadline),
            metadata=metadata | due or None,
            slackwater={key: value for key, value in options.items() if value} or None,
        )
        if replaced:
            message = "The name %r has passed to this batch from %s, %s. That one keeps its id."
            log.warning(message, name, replaced, " and ".join(changes))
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


def _changes(
    connection: Connection, earlier: Status, same_requests: bool, endpoint: str | None
) -> list[str]:
    """Why the earlier batch cannot stand for this one. Each is a clause about it."""
    path = f"/slackwater/v1/batches/{earlier.id}"
    if not same_requests:
        return ["which has other requests"]
    if is_total_loss(earlier) and not earlier.batch["slackwater"]["retried_by"]:
        return ["in which every request failed"]
    try:
        connection.get(f"{path}/results", cursor=earlier.total, limit=1)
    except SlackwaterError as error:
        if error.status_code != 410:
            raise
        return ["whose results have been deleted"]
    changes: list[str] = connection.get(f"{path}/changes", endpoint=endpoint)["data"]
    return changes


def _attached(earlier: Status) -> Status:
    if earlier.done:
        message = "Batch %s of %s has this name and these requests, so they do not run again."
        log.warning(message, earlier.id, local_time(earlier.batch["created_at"]))
    return earlier


def _require_ended(earlier: Status, changes: list[str]) -> None:
    if not earlier.done:
        raise _NameIsTaken(
            f"The name {earlier.name!r} belongs to {earlier.id}, {' and '.join(changes)}, and is "
            f"still {earlier.state}. Wait for it to end, cancel it, or choose another name.",
            409,
        )


def _first_endpoint(file: IO[bytes]) -> str | None:
    from slackwater._shared.reading import ANY_SIZE, read_values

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
