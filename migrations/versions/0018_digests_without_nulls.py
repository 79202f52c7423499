"""A contract's digest leaves out every null, so that a new optional field does not change it.

And a declaration that names no engine is stored so, where it used to be stored as vLLM's.
"""

import hashlib
import json
from typing import Any

import sqlalchemy as sa
import yaml
from alembic import op

revision = "0018"
down_revision = "0017"

_VERSIONS = sa.table(
    "contract_versions", sa.column("version"), sa.column("text"), sa.column("document", sa.JSON)
)
_REPORTS = sa.table("contract_reports", sa.column("digest"), sa.column("rules_digest"))


def upgrade() -> None:
    # Two versions may have had one digest and now differ. The newer one keeps their reports.
    for row in (
        op.get_bind().execute(sa.select(_VERSIONS).order_by(_VERSIONS.c.version.desc())).all()
    ):
        document = _with_engines_as_written(row.document, row.text)
        op.execute(sa.update(_VERSIONS).filter_by(version=row.version).values(document=document))
        # A report names its contract by these, and has to go on doing so.
        for column, unnamed in ((_REPORTS.c.digest, ""), (_REPORTS.c.rules_digest, "backends")):
            old = _digest(_without(row.document, unnamed))
            new = _digest(_without_nulls(_without(document, unnamed)))
            op.execute(sa.update(_REPORTS).where(column == old).values({column: new}))


def _with_engines_as_written(document: dict[str, Any], text: str) -> dict[str, Any]:
    written = (yaml.safe_load(text) or {}).get("backends") or {}
    backends = {
        name: declared | {"engine": written[name].get("engine")}
        for name, declared in document.get("backends", {}).items()
    }
    return document | {"backends": backends} if backends else document


def _without(document: dict[str, Any], field: str) -> dict[str, Any]:
    return {name: value for name, value in document.items() if name != field}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _digest(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
