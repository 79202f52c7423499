"""What the models of named batches stood for, and a prefix cache of its own for each tenant."""

import hashlib
import json
import secrets
from typing import Any

import sqlalchemy as sa
import yaml
from alembic import op

revision = "0013"
down_revision = "0012"

_BACKENDS = sa.table("backends", sa.column("models", sa.JSON))
_BATCHES = sa.table("batches", sa.column("number"), sa.column("name"), sa.column("models", sa.JSON))
_VERSIONS = sa.table(
    "contract_versions", sa.column("version"), sa.column("text"), sa.column("document", sa.JSON)
)


def upgrade() -> None:
    models = op.create_table(
        "batch_models",
        sa.Column("batch_number", sa.BigInteger().with_variant(sa.Integer(), "sqlite")),
        sa.Column("asked", sa.Text()),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("weights", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("batch_number", "asked", name="pk_batch_models"),
        sa.ForeignKeyConstraint(
            ["batch_number"],
            ["batches.number"],
            name="fk_batch_models_batch_number",
            ondelete="CASCADE",
        ),
    )
    op.bulk_insert(models, _models_of_named_batches())
    op.add_column("fleet", sa.Column("cache_secret", sa.Text(), nullable=False, server_default=""))
    fleet = sa.table("fleet", sa.column("cache_secret"))
    op.execute(sa.update(fleet).values(cache_secret=secrets.token_hex(32)))
    _stop_sharing_caches()


def _models_of_named_batches() -> list[dict[str, Any]]:
    """Their weights were not noted. With those last seen, any change from now on is noticed."""
    connection = op.get_bind()
    listings = [cards for cards in connection.scalars(sa.select(_BACKENDS.c.models)) if cards]
    named = connection.execute(sa.select(_BATCHES).where(_BATCHES.c.name.is_not(None)))
    return [
        {
            "batch_number": batch.number,
            "asked": model,
            "model": model,
            "weights": sorted({_weights(cards, model) for cards in listings if model in cards}),
        }
        for batch in named
        for model in batch.models
    ]


def _weights(cards: dict[str, Any], model: str) -> str:
    unrelated = {"created", "permission", "owned_by", "object", "max_model_len"}
    shown = [
        {key: value for key, value in card.items() if key not in unrelated}
        for card in (cards[model], cards.get(str(cards[model].get("parent")), {}))
    ]
    return hashlib.sha256(json.dumps(shown, sort_keys=True).encode()).hexdigest()[:16]


def _stop_sharing_caches() -> None:
    """A stored document spells out the old default. Only its text shows an operator's choice."""
    connection = op.get_bind()
    for row in connection.execute(sa.select(_VERSIONS)).all():
        chosen = (yaml.safe_load(row.text) or {}).get("requests") or {}
        if "requests" in row.document and "cache_salt" not in chosen:
            requests = row.document["requests"] | {"cache_salt": "per_tenant"}
            connection.execute(
                sa.update(_VERSIONS)
                .where(_VERSIONS.c.version == row.version)
                .values(document=row.document | {"requests": requests})
            )
