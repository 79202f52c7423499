"""A batch can count answers that break their schema as failed. Those from before do not."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.add_column(
        "batches",
        sa.Column("validate_answers", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    op.add_column(
        "batches", sa.Column("invalid", sa.BigInteger(), nullable=False, server_default="0")
    )
