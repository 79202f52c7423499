"""A batch's lease has the same column names as a backend's, and `untidy` says what is needed."""

from alembic import op

revision = "0019"
down_revision = "0018"

_RENAMED = {
    "step_token": "lease_token",
    "step_expires_at": "lease_expires_at",
    "step_failures": "lease_failures",
    "untidy": "needs_pruning",
}


def upgrade() -> None:
    op.drop_index("ix_batches_untidy", "batches")
    for old, new in _RENAMED.items():
        op.alter_column("batches", old, new_column_name=new)
    op.create_index(op.f("ix_batches_needs_pruning"), "batches", ["needs_pruning"])
