"""A check by the service, which knows the models, the contract and how fast batches go."""

import threading

from fastapi import APIRouter

from app.access.auth import Authenticated
from app.access.caller import Caller
from app.backends.repository import list_backends, served_models
from app.contract.live import live_contract
from app.contract.permissions import job_classes, permitted_class
from app.files.repository import get_file
from app.forecast.repository import models_at_zero
from app.forecast.schemas import Forecast
from app.forecast.sites import read_sites
from app.http.dependencies import ServicesDep
from app.http.durations import window_seconds
from app.http.errors import ApiError, NotFound
from app.http.moments import parse_future
from app.infra.db import now
from app.infra.services import Services
from app.inputs.check.duration import Trial, remedies
from app.inputs.check.offline import survey
from app.inputs.check.report import CheckReport, CheckRequest
from app.inputs.check.sizing import Sizing
from app.inputs.reading import ServedModels, read_requests
from app.inputs.reading.endpoints import require_endpoint

router = APIRouter(tags=["Check"])

# A check reads a whole file in the API's process, and asks for a backend's tokenizer.
_checks = threading.BoundedSemaphore(2)


@router.post("/slackwater/v1/check")
def check(form: CheckRequest, caller: Authenticated, services: ServicesDep) -> CheckReport:
    """Every bad line, prompts that are too long, token totals and a forecast. No inference."""
    endpoint = require_endpoint(form.endpoint)
    if not _checks.acquire(blocking=False):
        message = "Other files are being checked. Try again shortly."
        raise ApiError(429, message, code="busy", headers={"Retry-After": "10"})
    try:
        return _check_upload(services, caller, form, endpoint)
    finally:
        _checks.release()


def _check_upload(
    services: Services, caller: Caller, form: CheckRequest, endpoint: str | None
) -> CheckReport:
    settings, contract = services.settings, live_contract(services).current()
    queue_class = contract.default_class
    if form.queue_class or job_classes(contract, caller):
        queue_class = permitted_class(contract, caller, form.queue_class, "queue_class")
    with services.db.read() as session:
        file = get_file(session, caller.tenant, form.input_file_id)
        deadline = now(session) + window_seconds(form.completion_window)
        if form.deadline:
            deadline = parse_future(form.deadline, now(session), param="deadline")
        # For each model, the last in this order: one that is reachable, if any is.
        known = sorted(
            list_backends(session), key=lambda b: bool((b.status or {}).get("reachable"))
        )
        roots, at_zero = served_models(session), models_at_zero(session)
    backends = {model: backend for backend in known for model in backend.models or ()}
    models = ServedModels({*backends, *at_zero}, settings.model_aliases, caller.models, roots)

    sizing = Sizing(backends, contract.requests, caller.tenant)
    try:
        with services.storage.open(file.key) as stream:
            items = read_requests(
                stream,
                endpoint=endpoint,
                models=models if backends else None,
                extra_fields=sizing.rules.extra_fields,
                limits=settings.limits,
                scratch=settings.data_dir,
            )
            report = survey(items, sizing.examine)
    except FileNotFoundError as error:  # deleted meanwhile
        raise NotFound("file", file.id) from error

    if not backends:
        report.notes.append("No backend has listed its models yet, so none could be checked.")
    elif sizing.loads:
        report.tokens = sizing.totals()
        with services.db.read() as session:
            sites = read_sites(session, contract, moment := now(session))
        trial = Trial(sites, sizing.loads, (queue_class, caller.tenant), deadline, moment)
        ahead = contract.job_class(queue_class).priority
        others = [n for n in job_classes(contract, caller) if contract.classes[n].priority < ahead]
        _add_forecast(report, trial, others)
    return report


def _add_forecast(report: CheckReport, trial: Trial, more_urgent: list[str]) -> None:
    if not (ends := trial.ends()):
        report.notes.append("No forecast yet: its model has not been seen at work.")
        return
    report.forecast = Forecast.of(ends, trial.deadline, trial.now)
    report.estimated_seconds = ends.expected_at and round(ends.expected_at - trial.now, 1)
    if report.forecast.outlook != "on_time":
        report.remedies = list(remedies(trial, ends, more_urgent))
