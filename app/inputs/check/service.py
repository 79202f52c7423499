"""A check by the service, which knows the models, the contract and how fast batches go."""

from sqlalchemy.orm import Session

from app.access.caller import Caller
from app.backends.repository import list_backends, served_models
from app.contract.live import live_contract
from app.files.repository import get_file
from app.http.errors import NotFound
from app.infra.services import Services
from app.inputs.check.duration import from_costs, from_history
from app.inputs.check.offline import survey
from app.inputs.check.report import Report
from app.inputs.check.sizing import Sizing
from app.inputs.reading import ServedModels, read_requests


def check_upload(services: Services, caller: Caller, file_id: str, endpoint: str | None) -> Report:
    settings = services.settings
    with services.db.read() as session:
        file = get_file(session, caller.tenant, file_id)
        # For each model, the last in this order: one that is reachable, if any is.
        known = sorted(
            list_backends(session), key=lambda b: bool((b.status or {}).get("reachable"))
        )
        roots = served_models(session)
    backends = {model: backend for backend in known for model in backend.models or ()}
    aliases = settings.model_aliases
    models = ServedModels(backends, aliases, caller.models, roots) if backends else None

    sizing = Sizing(backends, live_contract(services).current().requests, caller.tenant)
    try:
        with services.storage.open(file.key) as stream:
            items = read_requests(
                stream,
                endpoint=endpoint,
                models=models,
                extra_fields=sizing.rules.extra_fields,
                limits=settings.limits,
                scratch=settings.data_dir,
            )
            report = survey(items, sizing.examine)
    except FileNotFoundError as error:  # deleted meanwhile
        raise NotFound("file", file_id) from error

    if not backends:
        report.notes.append("No backend has listed its models yet, so none could be checked.")
    elif sizing.loads:
        report.tokens = sizing.totals()
        with services.db.read() as session:
            report.estimated_seconds, basis = _duration(session, sizing)
        report.notes.append(basis)
    return report


def _duration(session: Session, sizing: Sizing) -> tuple[float | None, str]:
    """The estimate, and what it rests on."""
    total, basis = 0.0, "The duration assumes the pace of your latest batches."
    for model, load in sizing.loads.items():
        seconds = from_history(session, sizing.tenant, model, load)
        if seconds is None:
            seconds = from_costs(sizing.backends[model], load)
            basis = "The duration is rough: it assumes one backend, and no chat on it."
        if seconds is None:
            return None, f"No duration yet: {model} has not been seen at work."
        total += seconds
    return round(total, 1), basis
