"""Compares what the operator declares about an engine with what is seen, and spells it as flags."""

import shlex
from typing import Any

from app.contract.document import Declaration


def mismatches(declared: Declaration, observed: Declaration) -> list[str]:
    """`observed` has only those fields set that were really seen."""
    stated, seen = _stated(declared), _stated(observed)
    return [
        f"the contract declares {field}: {_spelled(value)}, "
        f"but the backend shows {_spelled(seen[field])}"
        for field, value in stated.items()
        if field in seen and seen[field] != value
    ]


def unchecked(declared: Declaration, observed: Declaration) -> list[str]:
    """The declared fields about which nothing was seen."""
    return [field for field in _stated(declared) if field not in _stated(observed)]


def launch_command(declared: Declaration) -> str | None:
    """The command line that would make the declaration true."""
    if declared.assumed_engine not in ("vllm", "tgi"):
        return None
    if declared.engine == "tgi":
        command = ["text-generation-launcher", "--model-id", "MODEL"]
        settings = {"revision": declared.revision, "quantize": declared.quantization}
        settings |= declared.tgi.model_dump() if declared.tgi else {}
    else:
        command = ["vllm", "serve", "MODEL"]
        settings = declared.model_dump(exclude={"engine", "bound", "open_requests", "tgi"})
        settings["scheduling_policy"] = declared.scheduling_policy or "priority"
    for field, value in settings.items():
        flag = field.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            command += [f"--{flag}", str(value)]
    return shlex.join(command)


def _stated(declaration: Declaration) -> dict[str, Any]:
    ours = {"bound", "open_requests"}
    return declaration.model_dump(exclude=ours, exclude_unset=True, exclude_none=True)


def _spelled(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
