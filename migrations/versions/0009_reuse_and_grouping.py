"""Batches that reuse answers, run in another order than their file's, or raise a token limit."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    for column in (
        sa.Column("retry_max_tokens", sa.BigInteger()),
        sa.Column("reuse_from", sa.Text()),
        sa.Column("reused", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("group_prefixes", sa.Boolean(), nullable=False, server_default=sa.false()),
    ):
        op.add_column("batches", column)
    op.add_column("requests", sa.Column("file_index", sa.BigInteger()))
    grouped = sa.text("file_index IS NOT NULL")
    op.create_index(
        "ix_requests_file_order",
        "requests",
        ["batch_number", "file_index"],
        sqlite_where=grouped,
        postgresql_where=grouped,
    )
