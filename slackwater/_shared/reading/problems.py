"""What can be wrong with a file, in the shape of a failed batch's `errors`."""

import json
from bisect import insort
from dataclasses import dataclass
from typing import Any

_EXCERPT_CHARACTERS = 80


@dataclass(frozen=True, slots=True)
class InputProblem:
    code: str
    message: str
    line: int | None = None
    """Counted from 1, as an editor does. None when the cause is the file as a whole."""
    param: str | None = None

    def as_error(self) -> dict[str, Any]:
        return {"code": self.code, "message": self.message, "param": self.param, "line": self.line}


class Refusal(Exception):
    """Raised by a stage that knows the cause, and caught by the one that knows the line."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.param = param

    def at(self, line: int | None) -> InputProblem:
        return InputProblem(self.code, self.message, line, self.param)


class ProblemList:
    """The earliest problems by line, in whatever order they were found, and the total."""

    def __init__(self, keep: int = 100) -> None:
        self.first: list[InputProblem] = []
        self.total = 0
        self._keep = keep

    def __bool__(self) -> bool:
        return self.total > 0

    def add(self, problem: InputProblem) -> None:
        self.total += 1
        insort(self.first, problem, key=lambda kept: kept.line or 0)
        del self.first[self._keep :]

    def as_errors(self) -> list[dict[str, Any]]:
        """A batch's `errors.data`. If some were left out, a last entry gives the total."""
        errors = [problem.as_error() for problem in self.first]
        if self.total > len(self.first):
            message = f"The file has {self.total} problems; the first {len(self.first)} are listed."
            errors.append(InputProblem("too_many_errors", message).as_error())
        return errors


def quoted(text: str) -> str:
    """A user's text made short and safe for a message, a terminal and any database."""
    shown = json.dumps(text[:_EXCERPT_CHARACTERS], ensure_ascii=False)
    if not shown.isprintable():
        shown = "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in shown)
    return shown if len(text) <= _EXCERPT_CHARACTERS else f"{shown}..."
