"""Packages that `slackwater-client` leaves out."""

import importlib
from typing import Any


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0].replace("PIL", "pillow")
        raise ModuleNotFoundError(f"This needs {package}: pip install {package}") from error
