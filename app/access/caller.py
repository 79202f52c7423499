"""Who is behind a request, and which classes and models are open to them."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

DEFAULT_TENANT = "default"
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"
_Quota = Annotated[int, Field(ge=1, le=10**15)]


class KeyQuotas(BaseModel):
    """Each is compared with what the key's whole tenant uses. Null is no limit."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    open_batches: _Quota | None = Field(default=None, description="Unfinished batches.")
    queued_tokens: _Quota | None = Field(default=None, description="Their estimated input tokens.")
    stored_bytes: _Quota | None = Field(default=None, description="Files, results included.")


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
    quotas: KeyQuotas = field(default_factory=KeyQuotas)

    def may_use_model(self, model: str) -> bool:
        return self.models is None or model in self.models


LOCAL_CALLER = Caller(name="local", operator=True)
"""The user who started a service that has no keys. It serves nobody else."""
