"""What a cell means, whichever library held it, and how it is written as text."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

_LEAVES = (str, int, bool, type(None))
_MISSING = {"NAType", "NaTType"}


def plain(value: Any) -> Any:
    """In Python's own types at every depth, with None for what is missing. Containers are copied.

    An array of several dimensions, such as an image, stays an array.
    """
    if type(value) in _LEAVES:
        return value
    if type(value).__module__.startswith("numpy") and hasattr(value, "ndim"):
        return _from_numpy(value)
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return None if type(value).__name__ in _MISSING else value


def _from_numpy(value: Any) -> Any:
    if value.ndim > 1:
        return value
    if value.dtype.kind == "f" and value.dtype.itemsize != 8:
        # Widened directly, the float32 that was typed as 4.7 would be 4.699999809265137.
        value = value.astype(str).astype(float)
    elif value.dtype.kind in "Mm" and "ns" in value.dtype.name:
        # NumPy would give a count of nanoseconds, and not a time.
        value = value.astype(value.dtype.name.replace("ns", "us"))
    return plain(value.tolist())


def not_text(value: object) -> str:
    raise TypeError(f"it holds {type(value).__name__}, which is not text")


def as_json(value: Any, other: Callable[[Any], str] = not_text) -> Any:
    """As a value of strict JSON. `other` is asked for what has no text of its own."""
    if type(value := plain(value)) in _LEAVES:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {cell_text(key, other): as_json(item, other) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, other) for item in value]
    if hasattr(value, "tolist") and hasattr(value, "ndim"):
        return as_json(list(value) if value.ndim else value.tolist(), other)
    if isinstance(value, str | int):
        return value
    # The text of any other object is its `repr`, which shows its address or a part of its content.
    has_text = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    return str(value) if has_text and not isinstance(value, bytes | bytearray) else other(value)


def cell_text(value: Any, other: Callable[[Any], str] = not_text) -> str:
    """A cell as it goes into a prompt or a CSV file."""
    value = as_json(value, other)
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)
