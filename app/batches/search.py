"""Finding a batch by any part of its names, whatever their case and accents.

The folding is done here, because SQLite knows the case of ASCII letters only.
"""

import unicodedata

from sqlalchemy import ColumnElement

from app.ledger.models import Batch

# A retry keeps its source's keywords, and a chain of retries must not grow without end.
_MAX_CHARACTERS = 2000


def keywords(*names: str | None) -> str:
    letters = unicodedata.normalize("NFKD", "\n".join(filter(None, names)).casefold())
    return "".join(one for one in letters if not unicodedata.combining(one))[:_MAX_CHARACTERS]


def matches(text: str) -> ColumnElement[bool]:
    sought = keywords(text)
    by_name, by_id = (one.contains(sought, autoescape=True) for one in (Batch.keywords, Batch.id))
    return by_name | by_id
