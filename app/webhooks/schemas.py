from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from app.http.shapes import Name, UnixSeconds
from app.webhooks.events import EVENT_TYPES, EventType

Url = Annotated[str, StringConstraints(max_length=2048, pattern=r"^[^\x00-\x20]+$")]
EventTypes = Annotated[list[EventType], Field(min_length=1, max_length=32)]


class WebhookCreate(BaseModel):
    name: Name
    url: Url
    event_types: EventTypes


class WebhookUpdate(BaseModel):
    name: Name | None = None
    url: Url | None = None
    event_types: EventTypes | None = None


class SecretRotation(BaseModel):
    keep_old_secret_active_for_24_hours: bool = False


class WebhookTrial(BaseModel):
    event_type: EventType


class WebhookObject(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    object: Literal["webhook_endpoint"] = "webhook_endpoint"
    name: str
    url: str
    event_types: list[str]
    signing_secret_hint: str
    created_at: UnixSeconds
    updated_at: UnixSeconds


class WebhookWithSecret(WebhookObject):
    signing_secret: str = Field(description="Shown only here.", validation_alias="secret")


class WebhookDeleted(BaseModel):
    id: str
    object: Literal["webhook_endpoint.deleted"] = "webhook_endpoint.deleted"
    deleted: Literal[True] = True


class TrialResult(BaseModel):
    object: Literal["webhook_endpoint.test"] = "webhook_endpoint.test"
    webhook_endpoint_id: str
    event_type: EventType
    status_code: int = Field(description="What the receiver answered.")
    success: Literal[True] = True


class EventTypeList(BaseModel):
    object: Literal["list"] = "list"
    data: tuple[EventType, ...] = EVENT_TYPES
