"""A contract's digest leaves out every null, so that a new optional field does not change it."""

import hashlib
import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0018"
down_revision = "0017"

_VERSIONS = sa.table("contract_versions", sa.column("document", sa.JSON))
_REPORTS = sa.table("contract_reports", sa.column("digest"), sa.column("rules_digest"))


def upgrade() -> None:
    for document in op.get_bind().scalars(sa.select(_VERSIONS.c.document)).all():
        rules = {name: value for name, value in document.items() if name != "backends"}
        # A report names its contract by these, and has to go on doing so.
        for column, named in ((_REPORTS.c.digest, document), (_REPORTS.c.rules_digest, rules)):
            old, new = _digest(named), _digest(_without_nulls(named))
            op.execute(sa.update(_REPORTS).where(column == old).values({column: new}))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _digest(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
