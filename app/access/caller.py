"""Who is behind a request, and which classes and models are open to them."""

from dataclasses import dataclass

DEFAULT_TENANT = "default"


@dataclass(frozen=True, slots=True)
class Quotas:
    """Each is compared with what the whole tenant uses, on all backends. None is no limit."""

    open_batches: int | None = None
    queued_tokens: int | None = None
    stored_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    tenant: str = DEFAULT_TENANT
    key_id: str | None = None
    operator: bool = False
    classes: tuple[str, ...] | None = None
    """Job classes. None is all that the contract opens to the tenant."""
    gateway_class: str | None = None
    models: tuple[str, ...] | None = None
    quotas: Quotas = Quotas()

    def may_use_model(self, model: str) -> bool:
        return self.models is None or model in self.models


LOCAL_CALLER = Caller(name="local", operator=True)
"""The user who started a service that has no keys. It serves nobody else."""


NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"
