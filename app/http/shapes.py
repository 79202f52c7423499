"""Pieces that many requests and replies share."""

from collections.abc import Sequence
from typing import Annotated, Generic, Literal, Self, TypeVar

from fastapi import Header, Query
from pydantic import BaseModel, BeforeValidator, StringConstraints

Name = Annotated[str, StringConstraints(min_length=1, max_length=255, pattern=r"^[^\x00-\x1f]*$")]
"""An id or a name from a caller, in a form that every database takes."""

UnixSeconds = Annotated[int, BeforeValidator(int)]
"""A reply has whole seconds, where a row has a float."""

Cursor = Annotated[
    str,
    Query(max_length=255, pattern=r"^[^\x00]*$", description="The last id of the page before."),
]

IdempotencyKey = Annotated[
    Name | None,
    Header(
        alias="Idempotency-Key",
        description="A repeat with the same key returns the first object, and makes no second.",
    ),
]


Item = TypeVar("Item", bound=BaseModel)


class Page(BaseModel, Generic[Item]):
    object: Literal["list"] = "list"
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def of(cls, items: Sequence[Item], limit: int) -> Self:
        """`items` comes from a query for one more than `limit`."""
        data = list(items[:limit])
        first_id, last_id = (vars(data[0])["id"], vars(data[-1])["id"]) if data else (None, None)
        return cls(data=data, first_id=first_id, last_id=last_id, has_more=len(items) > limit)


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: ErrorDetail
