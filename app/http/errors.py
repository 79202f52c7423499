"""Refusals that the API reports in OpenAI's shape. Raise one anywhere below a route."""

from collections.abc import Mapping
from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.headers = dict(headers or {})

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }


class InvalidRequest(ApiError):
    def __init__(self, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(400, message, code=code, param=param)


class Unauthenticated(ApiError):
    def __init__(self) -> None:
        message = "The API key is missing, unknown or revoked."
        headers = {"WWW-Authenticate": "Bearer"}
        super().__init__(401, message, code="invalid_api_key", headers=headers)


class NotFound(ApiError):
    def __init__(self, kind: str, id: str, *, param: str | None = None) -> None:
        super().__init__(404, f"No such {kind}: {id[:100]!r}.", code="not_found", param=param)


class QuotaExceeded(ApiError):
    """Waiting would not help, so it is no 429."""

    def __init__(self, message: str) -> None:
        super().__init__(403, message, code="quota_exceeded")


class Conflict(ApiError):
    """The object's state forbids it. OpenAI's clients would retry a 409 unless told not to."""

    def __init__(self, message: str, *, code: str = "conflict") -> None:
        super().__init__(409, message, code=code, headers={"x-should-retry": "false"})
