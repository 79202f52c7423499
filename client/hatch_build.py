"""Adds the SDK, which lies beside this folder in a checkout and inside it in a source archive."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AddSdk(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        home = root if (root / "slackwater").is_dir() else root.parent
        build_data["force_include"][str(home / "slackwater")] = "slackwater"
