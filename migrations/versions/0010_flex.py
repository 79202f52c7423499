"""The queues of flex requests, and what each tenant has been served."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    names = ("owner", "tenant", "queue_class", "model")
    op.create_table(
        "flex_queues",
        *(sa.Column(name, sa.Text(), nullable=False) for name in names),
        *(sa.Column(n, sa.BigInteger(), nullable=False) for n in ("requests", "running", "tokens")),
        sa.Column("longest_wait_seconds", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint(*names, name="pk_flex_queues"),
    )
    figures = (
        *("answers", "failed", "refused", "withdrawn", "input_tokens", "output_tokens"),
        *("wait_seconds", "waits_over_1s", "waits_over_10s", "waits_over_60s"),
    )
    op.create_table(
        "history_usage",
        sa.Column("step", sa.BigInteger(), nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("queue_class", sa.Text(), nullable=False),
        sa.Column("flex", sa.Boolean(), nullable=False),
        *(sa.Column(name, sa.Double(), nullable=False) for name in figures),
        sa.PrimaryKeyConstraint(
            "step", "start", "tenant", "queue_class", "flex", name="pk_history_usage"
        ),
    )
