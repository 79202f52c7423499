"""The README and the pages under docs/, taken apart into prose and code."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
PAGES.append("CHANGELOG.md")

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
_INVOCATION = re.compile(r"(?:^|[(|;&]) *(?:\w+=\S* +)*(?:\S*bin/)?slackwater (?=(.*))", re.M)


def prose(page):
    return _FENCED.sub("", (ROOT / page).read_text())


def blocks(page):
    """Pairs of a language and its code. Of a console's transcript, what was typed, as `sh`."""
    for language, code in _FENCED.findall((ROOT / page).read_text()):
        code = code.replace("\\\n", " ") if language != "python" else code
        if language == "console":
            code = "\n".join(line[2:] for line in code.splitlines() if line.startswith("$ "))
        yield "sh" if language in ("console", "bash", "shell") else language, code


def invocations(script):
    """The arguments of each `slackwater` command in a shell script."""
    for found in _INVOCATION.finditer(script):
        # A substitution inside it is one word, and one around it ends it.
        line = re.sub(r"\$\([^)]*\)", "WORD", found[1])
        yield shlex.split(re.split(r"[)|;&>#]", line)[0])
