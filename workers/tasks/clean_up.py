"""Removing what has expired or been deleted."""

from collections.abc import Callable

from app.access import audit
from app.batches import deletion, pruning
from app.experiment import store as experiment
from app.files import removal
from app.files.uploads.service import expire_uploads
from app.flex import queues
from app.history import store as history
from app.http.durations import DAY
from app.infra.services import Services

# The reconciler calls again while there is more, and other tasks get their turn in between.
_AT_ONCE = 200


def clean_up(services: Services, stopping: Callable[[], bool]) -> None:
    expire_uploads(services)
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
        files = removal.removable(session, _AT_ONCE)
    for file_id in files:
        removal.remove(services, file_id)
    with services.db.read() as session:
        batches = pruning.to_prune(session, _AT_ONCE)
    for number in batches:
        if not stopping():
            pruning.prune(services, number)
    services.db.empty_log()
