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
from app.http.errors import InvalidRequest

MAX_CHARACTERS = 256 * 1024
# Aliases can make a small document unfold into a huge or endless one.
_MAX_NODES = 50_000
_MAX_DEPTH = 12
# Finding the line of a fault means searching the document.
_MAX_FAULTS = 100
# YAML reads 1:2:3 as a number in base 60, in a time that grows with the square of its length.
_MAX_NUMBER_CHARACTERS = 100


@dataclass(frozen=True, slots=True)
class Fault:
    line: int
    path: str
    cause: str

    def __str__(self) -> str:
        return f"line {self.line}: {self.path + ': ' if self.path else ''}{self.cause}"


class InvalidContract(InvalidRequest):
    def __init__(self, *faults: Fault, heading: str = "The contract is refused") -> None:
        self.faults = sorted(faults, key=lambda fault: fault.line)
        message = "\n".join([f"{heading}:", *map(str, self.faults)])
        super().__init__(message, code="invalid_contract", param="text")


def parse_contract(text: str) -> Contract:
    data = _load(text)[1]
    if data is None:
        # It is usually a redirection gone wrong, and applying it would remove every limit.
        raise InvalidContract(Fault(1, "", "The file is empty. For the default, write {}."))
    try:
        contract = Contract.model_validate(data)
    except ValidationError as error:
        found = ((detail["loc"], _cause(detail)) for detail in error.errors())
        raise InvalidContract(*locate(text, found)) from None
    if faults := locate(text, breaches(contract)):
        raise InvalidContract(*faults)
    return contract


def locate(text: str, found: Iterable[Breach]) -> list[Fault]:
    """The first breaches, each with its line."""
    first = list(islice(found, _MAX_FAULTS))
    root = _load(text)[0] if first else None
    return [_fault_at(root, *breach) for breach in first]


def to_yaml(contract: Contract) -> str:
    return yaml.safe_dump(contract.model_dump(), sort_keys=False, allow_unicode=True, width=100)


def digest(contract: Contract, *, engines: bool = True) -> str:
    """Names the meaning, with or without the declarations. Comments and layout do not count.

    Nor do nulls, so that reports stay valid when the format gains an optional field.
    """
    data = contract.model_dump(exclude=None if engines else {"backends"}, exclude_none=True)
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
        raise InvalidContract(Fault(1, "", f"it is longer than {MAX_CHARACTERS} characters"))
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
        fault = Fault(mark.line + 1 if mark else 1, "", f"not valid YAML: {cause}")
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        fault = Fault(line, "", f"the character U+{error.character:04X} is not allowed")
    except RecursionError:
        fault = Fault(1, "", "it is nested too deeply")
    raise InvalidContract(fault)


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
            raise InvalidContract(Fault(node.start_mark.line + 1, "", cause)) from None
        return value


def _check_shape(root: yaml.Node) -> None:
    pending, visited = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        visited += 1
        if visited > _MAX_NODES or depth > _MAX_DEPTH:
            cause = "it is too large or too deeply nested, with its aliases unfolded"
            raise InvalidContract(Fault(node.start_mark.line + 1, "", cause))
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
            raise InvalidContract(Fault(line, "", "a key must be a plain name"))
        if key.value in lines:
            cause = f"this key is already on line {lines[key.value]}"
            raise InvalidContract(Fault(line, key.value, cause))
        lines[key.value] = line


def _fault_at(root: yaml.Node | None, location: Location, cause: str) -> Fault:
    """Points at the deepest part of the location that the text has."""
    keys = [str(key) for key in location if key != "[key]"]
    node, line = root, root.start_mark.line if root else 0
    for key in keys:
        entries = {}
        if isinstance(node, yaml.MappingNode):
            entries = {name.value: (name, value) for name, value in node.value}
        elif isinstance(node, yaml.SequenceNode):
            entries = {str(index): (item, item) for index, item in enumerate(node.value)}
        if key not in entries:
            break
        start, node = entries[key]
        line = start.start_mark.line
    return Fault(line + 1, ".".join(keys), cause)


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
    keys = iter(location)
    for key in keys:
        annotation = model.model_fields[str(key)].annotation
        if key in ("classes", "backends", "periods"):
            next(keys)
        model = next(
            option
            for option in (*get_args(annotation), annotation)
            if isinstance(option, type) and issubclass(option, BaseModel)
        )
    return list(model.model_fields)
