from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field

from app.files.models import File
from app.files.schemas import ExpiresAfter, FileObject, Purpose
from app.files.uploads.models import Upload, UploadStatus
from app.http.shapes import Name


class UploadCreate(BaseModel):
    bytes: int = Field(ge=0, description="The size of the whole file.")
    filename: Name
    purpose: Purpose
    mime_type: str | None = Field(None, description="Ignored: the content shows what a file is.")
    expires_after: ExpiresAfter | None = None


class UploadCompletion(BaseModel):
    part_ids: list[Name] = Field(description="In file order. Parts left out are discarded.")
    md5: Annotated[str, Field(max_length=32, description="In hex or base64.")] | None = None


class UploadObject(BaseModel):
    id: str
    object: Literal["upload"] = "upload"
    bytes: int
    filename: str
    purpose: str
    status: UploadStatus
    created_at: int
    expires_at: int
    file: FileObject | None

    @classmethod
    def of(cls, upload: Upload, file: File | None = None) -> Self:
        return cls(
            id=upload.id,
            bytes=upload.bytes,
            filename=upload.filename,
            purpose=upload.purpose,
            status=UploadStatus(upload.status),
            created_at=int(upload.created_at),
            expires_at=int(upload.expires_at),
            file=FileObject.of(file) if file else None,
        )


class PartObject(BaseModel):
    id: str
    object: Literal["upload.part"] = "upload.part"
    upload_id: str
    created_at: int
