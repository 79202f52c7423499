"""Objects that were stored after their batch had been tidied."""

from sqlalchemy import select

from app.infra.services import Services
from app.ledger.lifecycle import ENDED
from app.ledger.models import Batch, input_folder, results_folder


def discard_late_writes(services: Services, batch_id: str) -> None:
    """For a worker that has lost a batch: what it stored last may have come after `prune`."""
    ended = select(Batch).where(Batch.id == batch_id, Batch.status.in_(ENDED))
    with services.db.read() as session:
        batch = session.scalar(ended)
    if batch and batch.input_key is None:
        services.storage.delete_folder(input_folder(batch_id))
    if batch and (batch.results_deleted or not batch.total):
        services.storage.delete_folder(results_folder(batch_id))
