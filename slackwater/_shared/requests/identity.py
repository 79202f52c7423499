"""When two requests are the same. Reuse, named batches and the join of a table all go by this."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any


class Digest:
    """Of a sequence of JSON values. The order of an object's keys counts."""

    def __init__(self, *values: object) -> None:
        self._hash = hashlib.sha256()
        for value in values:
            self.add(value)

    def add(self, value: object) -> None:
        self._hash.update(json.dumps(value).encode())

    def __str__(self) -> str:
        return self._hash.hexdigest()


def canonical(body: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The body, without the order of keys where the engine reads them by name.

    Deeper down the order stays, since a model fills in a schema and reads a tool in that order.
    """
    if isinstance(messages := body.get("messages"), list):
        body = {**body, "messages": [_role_first(message) for message in messages]}
    return sorted(body.items())


def _role_first(message: Any) -> Any:
    return {"role": None, **message} if isinstance(message, dict) and "role" in message else message
