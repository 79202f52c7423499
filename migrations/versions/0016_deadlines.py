"""A batch has a deadline and a forecast. One from before has the end of its window."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    op.add_column("batches", sa.Column("deadline_at", sa.Double()))
    op.add_column("batches", sa.Column("max_output_tokens", sa.BigInteger()))
    op.create_table(
        "forecasts",
        sa.Column("batch_number", sa.BigInteger()),
        sa.Column("earliest_at", sa.Double()),
        sa.Column("expected_at", sa.Double()),
        sa.Column("latest_at", sa.Double()),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("urgent", sa.Boolean(), nullable=False),
        sa.Column("warned_of", sa.Double()),
        sa.Column("warned_late", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("batch_number", name="pk_forecasts"),
        sa.ForeignKeyConstraint(
            ["batch_number"],
            ["batches.number"],
            name="fk_forecasts_batch_number",
            ondelete="CASCADE",
        ),
    )
    op.create_table(
        "debts",
        sa.Column("backend_id", sa.BigInteger()),
        sa.Column("accounts", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("backend_id", name="pk_debts"),
        sa.ForeignKeyConstraint(
            ["backend_id"], ["backends.id"], name="fk_debts_backend_id", ondelete="CASCADE"
        ),
    )
    forecaster = op.create_table(
        "forecaster",
        sa.Column("id", sa.Integer(), autoincrement=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.Column("demand", sa.JSON(), nullable=False),
        sa.Column("group_models", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_forecaster"),
    )
    op.bulk_insert(forecaster, [{"id": 1, "due_at": 0.0, "demand": {}, "group_models": {}}])
