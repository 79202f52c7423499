"""Pick a few series out of a `/metrics` page.

This runs 20 times a second, and a whole page is 50 kB, nearly all of it histogram buckets.
So one regular expression finds the lines that matter. It takes 0.16 ms of CPU time for a real
page. `prometheus_client` takes 16 ms, or 1.1 ms if it is given those lines alone.
"""

import math
import re
from collections import defaultdict
from typing import NamedTuple

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


class Point(NamedTuple):
    value: float
    label_text: str

    @property
    def labels(self) -> dict[str, str]:
        return {name: _unescaped(text) for name, text in _LABEL.findall(self.label_text)}


def find_series(page: str, prefix: str, names: str) -> defaultdict[str, list[Point]]:
    """The finite points of each series, by its name after the prefix. Both are patterns."""
    found = defaultdict(list)
    for name, labels, written in re.findall(rf"\n{prefix}({names})(\{{.*\}})? (\S+)", "\n" + page):
        try:
            value = float(written)
        except ValueError:
            continue
        if math.isfinite(value):
            found[name].append(Point(value, labels))
    return found


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda m: "\n" if m[1] == "n" else m[1], text) if "\\" in text else text
