from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from app.access.caller import DEFAULT_TENANT, KeyQuotas
from app.contract.document import Name
from app.http.shapes import UnixSeconds

ModelName = Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,255}$")]


class KeyRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name
    tenant: Name = DEFAULT_TENANT
    operator: bool = False
    classes: list[Name] | None = Field(None, description="Job classes. Null is all.")
    gateway_class: Name | None = Field(None, description="Without one, only operators may chat.")
    models: list[ModelName] | None = Field(None, description="Served names. Null is all.")
    quotas: KeyQuotas = KeyQuotas()


class Key(KeyRequest):
    model_config = ConfigDict(from_attributes=True)

    id: str
    object: Literal["key"] = "key"
    hint: str = Field(description="The end of the secret.")
    created_at: UnixSeconds
    revoked_at: UnixSeconds | None


class NewKey(Key):
    secret: str = Field(description="Shown this once. Only its hash is stored.")


class KeyList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Key]
