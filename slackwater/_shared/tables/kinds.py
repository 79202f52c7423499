"""The type of a column of answers. It comes from the schema, and not from the rows."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from slackwater._shared.extras import require

Kind: TypeAlias = "str | list[Kind] | dict[str, Kind]"
"""One of JSON Schema's plain types, `float32` or `json`; a list of one kind; or named kinds."""

_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean"}
# As Polars spells them. Arrow has the same in lower case.
_TYPE_NAMES = {"integer": "Int64", "number": "Float64", "float32": "Float32", "boolean": "Boolean"}


def resolved(part: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a part of a schema refers to, and without its choice of null."""
    if not isinstance(part, Mapping):
        return {}
    if (reference := str(part.get("$ref", ""))).startswith("#/"):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        return target if isinstance(target, Mapping) else {}
    choices = [choice for choice in part.get("anyOf", ()) if choice != {"type": "null"}]
    return resolved(choices[0], root) if len(choices) == 1 else part


def kind_of(part: Any, root: Mapping[str, Any], within: tuple[int, ...] = ()) -> Kind:
    """Whatever has no single shape, such as a union or a tree, is kept as JSON text."""
    part = resolved(part, root)
    if id(part) in within:
        return "json"
    within = (*within, id(part))
    named = part.get("type") or [_PLAIN.get(type(value), "null") for value in part.get("enum", ())]
    types = ({named} if isinstance(named, str) else set(named)) - {"null"}
    if types <= {"object"} and (fields := part.get("properties")):
        if is_open(part) and len(within) > 1:
            return "json"
        return {name: kind_of(field, root, within) for name, field in fields.items()}
    if types == {"array"} and "items" in part and "prefixItems" not in part:
        return [kind_of(part["items"], root, within)]
    return str(types.pop()) if len(types) == 1 and types <= set(_PLAIN.values()) else "json"


def is_open(part: Mapping[str, Any]) -> bool:
    """Whether it invites fields that it does not name."""
    return part.get("additionalProperties", False) is not False or "patternProperties" in part


def as_kind(value: Any, kind: Kind) -> Any:
    """A valid answer as its column holds it. Raises `ValueError` if no column could."""
    if value is None:
        return None
    if isinstance(kind, dict):
        if not isinstance(value, dict):
            raise ValueError(f"{value!r:.40} is not an object")
        return {name: as_kind(value.get(name), inner) for name, inner in kind.items()}
    if isinstance(kind, list):
        return [as_kind(item, kind[0]) for item in value]
    if kind == "integer":
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"{value!r:.40} does not fit in 64 bits")
        return int(value)
    if kind in ("string", "json"):
        text = json.dumps(value, ensure_ascii=False) if kind == "json" else value
        text.encode()  # This raises for half of a character.
        return text
    return float(value) if kind == "number" else value


def arrow_type(kind: Kind) -> Any:
    pyarrow = require("pyarrow")
    if isinstance(kind, dict):
        return pyarrow.struct({name: arrow_type(inner) for name, inner in kind.items()})
    if isinstance(kind, list):
        return pyarrow.list_(arrow_type(kind[0]))
    return pyarrow.type_for_alias(_TYPE_NAMES.get(kind, "String").lower())


def polars_type(kind: Kind) -> Any:
    polars = require("polars")
    if isinstance(kind, dict):
        return polars.Struct({name: polars_type(inner) for name, inner in kind.items()})
    if isinstance(kind, list):
        return polars.List(polars_type(kind[0]))
    return getattr(polars, _TYPE_NAMES.get(kind, "String"))


def pandas_type(kind: Kind) -> str | None:
    """Types that have room for a failed row. None leaves text to the installed pandas."""
    if not isinstance(kind, str):
        return "object"
    return {"integer": "Int64", "number": "float64", "boolean": "boolean"}.get(kind)
