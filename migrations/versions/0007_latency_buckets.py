"""How the latencies of the chats that the plugin timed were spread."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "history_buckets",
        sa.Column("step", sa.BigInteger(), nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        sa.Column("backend", sa.Text(), nullable=False),
        sa.Column("loaded", sa.Boolean(), nullable=False),
        sa.Column("latency", sa.Text(), nullable=False),
        sa.Column("edge", sa.Double(), nullable=False),
        sa.Column("chats", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint(
            "step", "start", "backend", "loaded", "latency", "edge", name="pk_history_buckets"
        ),
    )
