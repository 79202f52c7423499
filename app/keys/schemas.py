from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from app.access.caller import DEFAULT_TENANT
from app.contract.document import Count, Name

ModelName = Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,255}$")]


class KeyQuotas(BaseModel):
    """Each is compared with what the key's whole tenant uses."""

    model_config = ConfigDict(extra="forbid")

    open_batches: Count | None = Field(None, description="Unfinished batches.")
    queued_tokens: Count | None = Field(None, description="Their estimated input tokens.")
    stored_bytes: Count | None = Field(None, description="Files, results included.")


class KeyRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name
    tenant: Name = DEFAULT_TENANT
    operator: bool = False
    classes: list[Name] | None = Field(None, description="Job classes. Null is all.")
    gateway_class: Name | None = Field(None, description="Without one, only operators may chat.")
    models: list[ModelName] | None = Field(None, description="Served names. Null is all.")
    quotas: KeyQuotas = KeyQuotas.model_validate({})


class Key(KeyRequest):
    id: str
    object: Literal["key"] = "key"
    hint: str = Field(description="The end of the secret.")
    created_at: int
    revoked_at: int | None


class NewKey(Key):
    secret: str = Field(description="Shown this once. Only its hash is stored.")


class KeyList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Key]
