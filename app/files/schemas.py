from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field

from app.files.models import UploadStatus
from app.http.shapes import Cursor, Name, UnixSeconds

Purpose = Literal["batch", "assistants", "fine-tune", "vision", "user_data", "evals"]


class ExpiresAfter(BaseModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=3600, le=2_592_000)


class FileForm(BaseModel):
    """The fields beside the content of an upload."""

    purpose: Purpose
    expires_after: ExpiresAfter | None = None


class FileQuery(BaseModel):
    after: Cursor = ""
    limit: int = Field(default=10_000, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"
    purpose: Name | None = None


class _FromRow(BaseModel, from_attributes=True):
    @classmethod
    def of(cls, row: object) -> Self:
        return cls.model_validate(row)


class FileObject(_FromRow):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: UnixSeconds
    expires_at: UnixSeconds
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


class FileDeleted(BaseModel):
    id: str
    object: Literal["file"] = "file"
    deleted: Literal[True] = True


class UploadCreate(BaseModel):
    bytes: int = Field(ge=0, description="The size of the whole file.")
    filename: Name
    purpose: Purpose
    mime_type: str | None = Field(None, description="Ignored: the content shows what a file is.")
    expires_after: ExpiresAfter | None = None


class UploadCompletion(BaseModel):
    part_ids: list[Name] = Field(description="In file order. Parts left out are discarded.")
    md5: Annotated[str, Field(max_length=32, description="In hex or base64.")] | None = None


class UploadObject(_FromRow):
    id: str
    object: Literal["upload"] = "upload"
    bytes: int
    filename: str
    purpose: str
    status: UploadStatus
    created_at: UnixSeconds
    expires_at: UnixSeconds
    file: FileObject | None = None


class PartObject(_FromRow):
    id: str
    object: Literal["upload.part"] = "upload.part"
    upload_id: str
    created_at: UnixSeconds
