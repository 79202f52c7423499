"""A batch's empty answers, what was ignored in its file, and what its file may unpack to."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    for name in ("empty", "extra_bytes"):
        op.add_column(
            "batches", sa.Column(name, sa.BigInteger(), nullable=False, server_default="0")
        )
    op.add_column("batches", sa.Column("max_unpacked_bytes", sa.BigInteger()))
    op.add_column("batches", sa.Column("input_warning", sa.Text()))
