"""Rows that people add to a table and that may not be data. Nothing proves it, so they are kept."""

import logging
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from slackwater._shared.tables.table import Record

log = logging.getLogger("slackwater")

_NUMBER = re.compile(r"[-+$€£¥]?\s*\d[\d.,\s]*%?")
_UNIT = re.compile(r"[(\[]?([^\W\d]{0,3}[$€£¥%°/][^\W\d]{0,3}|[^\W\d]{1,4})[)\]]?")
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt|合计|合計):?")


def noting_summaries(rows: Iterable[tuple[int, Record]], place: str) -> Iterator[Record]:
    """Warns of a row of units under the header, and of totals at the end. Rows come numbered."""
    before: tuple[int, Record] | None = None
    for index, (number, row) in enumerate(rows):
        if index == 1 and before and _are_units(before[1], row):
            _warn(f"{place} {before[0]} looks like units")
        before = number, row
        yield row
    if before and _are_totals(before[1]):
        _warn(f"{place} {before[0]} looks like totals")


def _are_units(row: Record, below: Record) -> bool:
    filled = _filled(row)
    return all(_UNIT.fullmatch(cell) and _is_number(below[name]) for name, cell in filled.items())


def _are_totals(row: Record) -> bool:
    label, *rest = _filled(row).values()
    return bool(_TOTAL.fullmatch(label) and rest) and all(map(_is_number, rest))


def _filled(row: Record) -> dict[str, str]:
    texts = {name: str(cell).strip() for name, cell in row.items() if cell is not None}
    return {name: text for name, text in texts.items() if text}


def _is_number(cell: Any) -> bool:
    return bool(_NUMBER.fullmatch(str(cell).strip()))


@lru_cache(maxsize=256)  # A job reads its table several times.
def _warn(finding: str) -> None:
    log.warning("%s, and is sent like any other row. Delete it if it is not data.", finding)
