from typing import Any, Literal

from sqlalchemy import BigInteger, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from app.infra.db import Base, Serial


class ContractReport(Base):
    __tablename__ = "contract_reports"

    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    digest: Mapped[str]
    rules_digest: Mapped[str] = mapped_column(index=True)
    """Of all but the declarations. Where only this one matches, the report is stale."""
    content: Mapped[dict[str, Any]]
    """A `Report`."""

    @property
    def verdict(self) -> Literal["passed", "failed"]:
        return "passed" if self.content["passed"] else "failed"


class ContractVersion(Base):
    """The highest is live. Version 0, the built-in default, comes with the table."""

    __tablename__ = "contract_versions"

    version: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    text: Mapped[str]
    """As its author wrote it, comments included."""
    document: Mapped[dict[str, Any]]
    """With every default filled in, so that no upgrade changes what it meant."""
    author: Mapped[str]
    reason: Mapped[str]
    applied_at: Mapped[float]
    restores: Mapped[int | None]
    forced: Mapped[bool]
    report_id: Mapped[int | None] = mapped_column(BigInteger, ForeignKey(ContractReport.id))
    warned_at: Mapped[float | None]
    """When a regression was logged. Nothing else in the row ever changes."""


class Measurement(Base):
    """One figure's mean over the time that a backend ran batch work under a version."""

    __tablename__ = "contract_measurements"

    version: Mapped[int] = mapped_column(ForeignKey(ContractVersion.version), primary_key=True)
    backend: Mapped[str] = mapped_column(primary_key=True)
    figure: Mapped[str] = mapped_column(primary_key=True)
    mean: Mapped[float]
    seconds: Mapped[float]
