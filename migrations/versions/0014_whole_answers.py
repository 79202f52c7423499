"""Answers are no longer resumed, so the contract's field for that and its counts go.

A paused answer was only ever in a dispatcher's memory. Its request is unfinished in the ledger.
"""

import hashlib
import json
import re
from typing import Any

import sqlalchemy as sa
import yaml
from alembic import op

revision = "0014"
down_revision = "0013"

_VERSIONS = sa.table(
    "contract_versions", sa.column("version"), sa.column("text"), sa.column("document", sa.JSON)
)
_REPORTS = sa.table("contract_reports", sa.column("digest"), sa.column("rules_digest"))


def upgrade() -> None:
    op.drop_column("batches", "resumed")
    op.drop_column("batches", "wasted_tokens")
    op.drop_column("history", "generated_tokens")
    op.drop_column("history", "wasted_tokens")
    for row in op.get_bind().execute(sa.select(_VERSIONS)).all():
        document = _without(row.document, "resume")
        version = sa.update(_VERSIONS).where(_VERSIONS.c.version == row.version)
        op.execute(version.values(text=_without_resume(row.text), document=document))
        # A report names its contract by these, and has to go on doing so.
        for column, unnamed in ((_REPORTS.c.digest, ""), (_REPORTS.c.rules_digest, "backends")):
            old, new = (_digest(_without(one, unnamed)) for one in (row.document, document))
            op.execute(sa.update(_REPORTS).where(column == old).values({column: new}))


def _without_resume(text: str) -> str:
    """The author's layout and comments stay, wherever the field has a line of its own."""
    written = yaml.safe_load(text) or {}
    if "resume" not in written:
        return text
    edited = re.sub(r"(?m)^(?=resume *: *\w)", "# ", text)
    rest = _without(written, "resume")
    try:
        if (yaml.safe_load(edited) or {}) == rest:
            return edited
    except yaml.YAMLError:
        pass
    return yaml.safe_dump(rest, sort_keys=False, allow_unicode=True)


def _without(document: dict[str, Any], field: str) -> dict[str, Any]:
    return {name: value for name, value in document.items() if name != field}


def _digest(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
