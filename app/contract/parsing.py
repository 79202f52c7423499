"""Reads a contract from YAML, naming the line and the cause of each fault, and writes one back."""

import difflib
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from app.contract.document import Contract
from app.contract.rules import Breach, Location, breaches

MAX_CHARACTERS = 256 * 1024
# Aliases can make a small document unfold into a huge or endless one.
_MAX_NODES = 50_000
_MAX_DEPTH = 12
# Finding the line of a fault means searching the document.
_MAX_PROBLEMS = 100
# YAML reads 1:2:3 as a number in base 60, in a time that grows with the square of its length.
_MAX_NUMBER_CHARACTERS = 100


@dataclass(frozen=True, slots=True)
class Problem:
    line: int
    path: str
    cause: str

    def __str__(self) -> str:
        return f"line {self.line}: {self.path + ': ' if self.path else ''}{self.cause}"


class InvalidContract(Exception):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(problems, key=lambda problem: problem.line)
        super().__init__("\n".join(map(str, self.problems)))


def parse_contract(text: str) -> Contract:
    root, data = _load(text)
    if data is None:
        # It is usually a redirection gone wrong, and applying it would remove every limit.
        raise InvalidContract([Problem(1, "", "The file is empty. For the default, write {}.")])
    try:
        contract = Contract.model_validate(data)
    except ValidationError as error:
        found = [(detail["loc"], _cause(detail)) for detail in error.errors()[:_MAX_PROBLEMS]]
        raise InvalidContract(_problem(root, *breach) for breach in found) from None
    refuse(text, breaches(contract))
    return contract


def refuse(text: str, found: Iterable[Breach]) -> None:
    """Raise `InvalidContract` with the line of each breach, if there is any."""
    if found := list(islice(found, _MAX_PROBLEMS)):
        root, _ = _load(text)
        raise InvalidContract(_problem(root, *breach) for breach in found)


def to_yaml(contract: Contract) -> str:
    """Every field in a fixed order, so that two texts differ only where their meaning does."""
    data = contract.model_dump()
    data["classes"] = dict(
        sorted(data["classes"].items(), key=lambda item: (item[1]["priority"], item[0]))
    )
    data["backends"] = dict(sorted(data["backends"].items()))
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=100)


def digest(contract: Contract, *, engines: bool = True) -> str:
    """Names the meaning, with or without the declarations. Comments and layout do not count."""
    data = contract.model_dump(exclude=None if engines else {"backends"})
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def differences(old: Contract, new: Contract) -> list[str]:
    before, after = dict(_leaves(old.model_dump())), dict(_leaves(new.model_dump()))
    return [
        f"{path}: {before.get(path, 'unset')} -> {after.get(path, 'unset')}"
        for path in sorted(before | after)
        if before.get(path) != after.get(path)
    ]


def _leaves(data: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, json.dumps(value, ensure_ascii=False)


def _load(text: str) -> tuple[yaml.Node | None, object]:
    if len(text) > MAX_CHARACTERS:
        raise InvalidContract([Problem(1, "", f"it is longer than {MAX_CHARACTERS} characters")])
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None, None
        _check_shape(root)
        return root, loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        problem = Problem(mark.line + 1 if mark else 1, "", f"not valid YAML: {cause}")
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = Problem(line, "", f"the character U+{error.character:04X} is not allowed")
    except RecursionError:
        problem = Problem(1, "", "it is nested too deeply")
    raise InvalidContract([problem])


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            if node.tag.endswith((":int", ":float")) and len(node.value) > _MAX_NUMBER_CHARACTERS:
                raise OverflowError
            value = super().construct_object(node, deep)
            if isinstance(value, str):
                value.encode()  # An escape can spell half a character.
        except (ValueError, LookupError, AttributeError, OverflowError):
            # PyYAML lets these out for a value that only looks like its type, such as 2025-13-45.
            cause = f"{str(node.value)[:40]!a} cannot be read as {node.tag.rpartition(':')[2]}"
            raise InvalidContract([Problem(node.start_mark.line + 1, "", cause)]) from None
        return value


def _check_shape(root: yaml.Node) -> None:
    pending, visited = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        visited += 1
        if visited > _MAX_NODES or depth > _MAX_DEPTH:
            cause = "it is too large or too deeply nested, with its aliases unfolded"
            raise InvalidContract([Problem(node.start_mark.line + 1, "", cause)])
        if isinstance(node, yaml.SequenceNode):
            pending.extend((item, depth + 1) for item in node.value)
        elif isinstance(node, yaml.MappingNode):
            _check_keys(node)
            pending.extend((value, depth + 1) for _, value in node.value)


def _check_keys(mapping: yaml.MappingNode) -> None:
    """PyYAML would keep the last of two equal keys without a word."""
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise InvalidContract([Problem(line, "", "a key must be a plain name")])
        if key.value in lines:
            cause = f"this key is already on line {lines[key.value]}"
            raise InvalidContract([Problem(line, key.value, cause)])
        lines[key.value] = line


def _problem(root: yaml.Node | None, location: Location, cause: str) -> Problem:
    """Points at the deepest part of the location that the text has."""
    steps = [step for step in location if step != "[key]"]
    node, line = root, root.start_mark.line if root else 0
    for step in steps:
        entries = {}
        if isinstance(node, yaml.MappingNode):
            entries = {key.value: (key, value) for key, value in node.value}
        elif isinstance(node, yaml.SequenceNode):
            entries = {str(index): (item, item) for index, item in enumerate(node.value)}
        if str(step) not in entries:
            break
        start, node = entries[str(step)]
        line = start.start_mark.line
    return Problem(line + 1, ".".join(map(str, steps)), cause)


def _cause(detail: ErrorDetails) -> str:
    given = ascii(detail["input"])[:60]
    match detail["type"]:
        case "extra_forbidden" if detail["loc"] == ("resume",):
            return "remove it: a request that is closed for chat now always starts again"
        case "extra_forbidden":
            known = _fields_at(detail["loc"][:-1])
            close = difflib.get_close_matches(str(detail["loc"][-1]), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
            return f"unknown key; {hint}"
        case "string_pattern_mismatch" | "string_type" if detail["loc"][-1:] == ("hours",):
            return "should be two times on a 24-hour clock, such as 09:00-18:00"
        case "missing":
            return "this key is required"
        case "model_type" | "dict_type":
            return f"should be a mapping of keys to values, not {given}"
    return f"{detail['msg'].removeprefix('Input ')}, not {given}"


def _fields_at(location: Location) -> list[str]:
    model: type[BaseModel] = Contract
    steps = iter(location)
    for step in steps:
        annotation = model.model_fields[str(step)].annotation
        if step in ("classes", "backends", "periods"):
            next(steps)
        model = next(
            option
            for option in (*get_args(annotation), annotation)
            if isinstance(option, type) and issubclass(option, BaseModel)
        )
    return list(model.model_fields)
