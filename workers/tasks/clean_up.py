"""Removing what has expired or been deleted."""

from collections.abc import Callable

from app.access import audit
from app.batches import deletion
from app.experiment import store as experiment
from app.files import service as files
from app.files import uploads
from app.flex import queues
from app.history import store as history
from app.http.durations import DAY
from app.infra.services import Services

# The reconciler calls again while there is more, and other tasks get their turn in between.
_AT_ONCE = 200


def clean_up(services: Services, stopping: Callable[[], bool]) -> None:
    uploads.expire(services)
    history.thin(services.db)
    experiment.delete_old(services.db)
    with services.db.write() as session:
        queues.remove_expired(session)
        deletion.forget_deleted(session)
    if days := services.settings.purge_days:
        with services.db.write() as session:
            deletion.delete_old(session, days * DAY, _AT_ONCE)
            audit.delete_old(session, days * DAY)
    with services.db.read() as session:
        file_ids = session.scalars(files.TO_REMOVE.limit(_AT_ONCE)).all()
    for file_id in file_ids:
        files.remove(services, file_id)
    with services.db.read() as session:
        numbers = session.scalars(deletion.TO_PRUNE.limit(_AT_ONCE)).all()
    for number in numbers:
        if not stopping():
            deletion.prune(services, number)
    services.db.empty_log()
