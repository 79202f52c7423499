import threading

from fastapi import APIRouter

from app.access.auth import Authenticated
from app.http.dependencies import ServicesDep
from app.http.errors import ApiError, InvalidRequest
from app.inputs.check.report import CheckRequest, Report
from app.inputs.check.service import check_upload
from app.inputs.reading import ENDPOINTS, canonical_endpoint

router = APIRouter(tags=["Check"])

# A check reads a whole file in the API's process, and asks for a backend's tokenizer.
_checks = threading.BoundedSemaphore(2)


@router.post("/slackwater/v1/check")
def check(form: CheckRequest, caller: Authenticated, services: ServicesDep) -> Report:
    """Every bad line, prompts that are too long, token totals and a forecast. No inference."""
    endpoint = form.endpoint and canonical_endpoint(form.endpoint)
    if form.endpoint and endpoint is None:
        message = f"The endpoint must be one of {', '.join(ENDPOINTS)}."
        raise InvalidRequest(message, param="endpoint")
    if not _checks.acquire(blocking=False):
        message = "Other files are being checked. Try again shortly."
        raise ApiError(429, message, code="busy", headers={"Retry-After": "10"})
    try:
        return check_upload(services, caller, form, endpoint)
    finally:
        _checks.release()
