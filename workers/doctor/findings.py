"""What the doctor has to say."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from app.backends.engines import OTHER, Engine
from app.contract.declarations import launch_command, mismatches, unchecked
from app.contract.document import Declaration


class Level(StrEnum):
    OK = "ok"
    NOTE = "note"
    WARNING = "warning"
    """Slackwater works, but harvests less or protects chat less well."""
    PROBLEM = "problem"


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    text: str
    fix: str | None = None


@dataclass(slots=True)
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    observed: dict[str, Any] = field(default_factory=dict)
    """The fields of a `Declaration` that were really seen."""
    engine: Engine = OTHER
    has_plugin: bool = False
    """It is loaded and has not stopped, so nothing that pacing from outside needs is missed."""

    def add(self, level: Level, text: str, fix: str | None = None) -> None:
        self.findings.append(Finding(level, text, fix))

    def unanswered(self, url: str, error: Exception) -> None:
        fix = "Check the address and port, and that vLLM has finished starting."
        self.add(Level.PROBLEM, f"{url} does not answer: {error}", fix)

    def compare(self, declared: Declaration) -> None:
        observed = Declaration(**self.observed)
        command = launch_command(declared)
        fix = "Correct the contract" + (f", or start the engine as: {command}" if command else ".")
        differences = mismatches(declared, observed)
        for difference in differences:
            self.add(Level.PROBLEM, f"{difference[0].upper()}{difference[1:]}.", fix)
        if not differences:
            self.add(Level.OK, "Nothing seen contradicts the contract.")
        if unseen := unchecked(declared, observed):
            self.add(Level.NOTE, f"Declared, but not seen from here: {', '.join(unseen)}.")
