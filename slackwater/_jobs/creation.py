"""From a file of requests to a batch: a new one, or the one that already has its name."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import IO, Any

import tenacity

from slackwater._http.connection import Connection, given
from slackwater._http.errors import SlackwaterError, ignoring
from slackwater._jobs.deadline import Deadline, as_sent, resolve, window_for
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


@dataclass
class BatchOptions:
    """The keywords of `submit_batch` that are about the batch, and go into no request."""

    queue_class: str | None = None
    name: str | None = None
    deadline: Deadline | None = None
    completion_window: str | None = None
    until_valid: int = 0
    metadata: Mapping[str, str] | None = None
    first: int | None = None
    group_prefixes: bool = False

    def __post_init__(self) -> None:
        if type(retries := self.until_valid) is not int or retries < 0:
            raise ValueError(f"until_valid is a number of retries, such as 3, not {retries!r}.")
        self.due = None if self.deadline is None else resolve(self.deadline)

    @classmethod
    def take(cls, keywords: dict[str, Any], **defaults: Any) -> "BatchOptions":
        """Removes them from `keywords`, which is left with what goes into the requests."""
        taken = {field.name: keywords.pop(field.name, None) for field in fields(cls)}
        return cls(**defaults | given(taken))

    @property
    def window(self) -> str:
        return self.completion_window or window_for(self.due)


def create_batch(
    connection: Connection,
    requests: RequestFile,
    endpoint: str | None,
    options: BatchOptions,
    **extensions: Any,
) -> Status:
    """`extensions` go under the batch's `slackwater` key."""
    name, metadata = options.name, _metadata(requests, options)
    file_id: str | None = None

    # Between the look and the request, another caller may take the name or delete its holder.
    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda e: getattr(e, "status_code", 0) in (404, 409)),
        stop=tenacity.stop_after_attempt(_TRIES_FOR_A_NAME if name else 1),
        reraise=True,
    )
    def attach_or_create() -> Status:
        nonlocal file_id
        ours, changes = {"name": name, "group_prefixes": options.group_prefixes, **extensions}, []
        if name and (earlier := find_named(connection, name)):
            is_same = metadata_of(earlier).get(DIGEST_KEY) == metadata[DIGEST_KEY]
            if not _gives_up_its_name(earlier):
                route = endpoint or _first_endpoint(requests.file)
                if not (changes := _changes(connection, earlier, is_same, route)):
                    return _attached(earlier)
                _require_ended(earlier, changes)
                ours["replaces"] = earlier.id
            elif is_same and earlier.completed:
                ours["reuse_from"] = ours["reuse_from"] or earlier.id
        # Only now, so that a script can still attach once its deadline has passed.
        due = {"deadline": as_sent(options.due)} if options.due else {}
        file_id = file_id or upload(connection, requests.file, requests.name)
        batch = connection.post(
            "/v1/batches",
            input_file_id=file_id,
            endpoint=endpoint,
            completion_window=options.window,
            metadata=metadata | due or None,
            slackwater={key: value for key, value in ours.items() if value} or None,
        )
        if changes:
            message = "The name %r has passed to this batch from %s, %s. That one keeps its id."
            log.warning(message, name, ours["replaces"], " and ".join(changes))
        return parse_status(batch)

    try:
        status = attach_or_create()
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


def _metadata(requests: RequestFile, options: BatchOptions) -> dict[str, str]:
    # These two describe a batch's own requests, so they must not be copied from another's.
    own = {k: v for k, v in (options.metadata or {}).items() if k not in (METADATA_KEY, DIGEST_KEY)}
    if options.due and "deadline" in own:
        raise ValueError("Give the deadline once: it is also in the metadata.")
    if options.queue_class:
        own["queue_class"] = options.queue_class
    if options.name:
        own[DIGEST_KEY] = _digest(requests)
    return own | requests.metadata


def _digest(requests: RequestFile) -> str:
    """The order in which keywords were added to each body makes no difference."""
    if not requests.is_ours:
        return str(hashlib.file_digest(requests.file, "sha256").hexdigest())  # type: ignore[call-overload]
    digest = Digest()
    for request in map(json.loads, filter(bytes.strip, requests.file)):
        digest.add(sorted((request | {"body": canonical(request["body"])}).items()))
    return str(digest)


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
    with ignoring(410):
        connection.get(f"{path}/results", cursor=earlier.total, limit=1)
        return list(connection.get(f"{path}/changes", endpoint=endpoint)["data"])
    return ["whose results have been deleted"]


def _attached(earlier: Status) -> Status:
    if earlier.done:
        message = "Batch %s of %s has this name and these requests, so they do not run again."
        log.warning(message, earlier.id, local_time(earlier.batch["created_at"]))
    return earlier


def _require_ended(earlier: Status, changes: list[str]) -> None:
    if not earlier.done:
        raise SlackwaterError(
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
