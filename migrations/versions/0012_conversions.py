"""The table behind a file of requests, and the quotations that outlived their files."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.create_table(
        "conversions",
        sa.Column("file_id", sa.Text(), nullable=False),
        sa.Column("table_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("file_id", name="pk_conversions"),
        sa.ForeignKeyConstraint(
            ["table_id"], ["files.id"], name="fk_conversions_table_id", ondelete="CASCADE"
        ),
    )
    op.create_index("ix_conversions_table_id", "conversions", ["table_id"])
    # The workers then look at each again, and erase what it quotes of files that have gone.
    op.execute(
        "UPDATE batches SET untidy = true "
        "WHERE failed > 0 OR problem_count > 0 OR input_warning IS NOT NULL"
    )
