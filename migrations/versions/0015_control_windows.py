"""Chat's slowdown is measured in control windows, so a model's guesses of it go."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"

_GUESSED = (
    *("within_bound_seconds", "estimated_seconds"),
    *("ttft_alone_sum", "ttft_bound_sum", "tpot_alone_sum", "tpot_bound_sum"),
)


def upgrade() -> None:
    op.create_table(
        "control_blocks",
        sa.Column("backend", sa.Text()),
        sa.Column("start", sa.BigInteger()),
        sa.Column("content", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("backend", "start", name="pk_control_blocks"),
    )
    op.create_table(
        "proofs",
        sa.Column("id", sa.Text()),
        sa.Column("backends", sa.JSON(), nullable=False),
        sa.Column("chats_per_second", sa.Double()),
        sa.Column("began_at", sa.Double(), nullable=False),
        sa.Column("ends_at", sa.Double(), nullable=False),
        sa.Column("renewed_until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_proofs"),
    )
    for name in _GUESSED:
        op.drop_column("history", name)
    op.add_column(
        "history", sa.Column("spare_seconds", sa.Double(), nullable=False, server_default="0")
    )
