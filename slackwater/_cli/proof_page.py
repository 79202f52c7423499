"""A proof as one HTML file that loads nothing, so that it can be sent to the owner of the chat."""

from html import escape
from math import log
from typing import Any

from slackwater._cli.slowdown import FIGURES, Slowdown, basis, rows, verdict
from slackwater._shared.text import duration, local_time

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #212529; max-width: 44rem; margin: 2rem auto }
td, th { text-align: left; padding: 0.1rem 1.5rem 0.1rem 0 } th { font-size: 0.75rem }
svg { width: 100%; font-size: 13px } .note { color: #5c636a }
"""
_METHOD = (
    "Batch work was stopped in half of all windows of a few seconds, chosen at random. A slowdown "
    "is chat's latency beside batch work, divided by its latency in those control windows. TTFT is "
    "the time to the first token, and TPOT the time for each later one. p50 is the median, and p95 "
    "is what the slowest 5% of chats exceed. Bars are 95% intervals, and the bound is red."
)
_LEFT, _RIGHT, _ROW = 110, 660, 34


def page(proof: dict[str, Any]) -> str:
    when = f"Measured for {duration(proof['seconds'])} from {local_time(proof['began_at'])}."
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>What batch work costs chat</title><style>{_STYLE}</style>"
        f"<h1>What batch work costs chat</h1><p>{escape(when)}</p>"
        f'{"".join(map(_section, proof["backends"]))}<p class="note">{_METHOD}</p></html>\n'
    )


def harvest(found: Slowdown) -> str:
    share = f", an estimated {found['harvest']:.0%} of a full engine" if found["harvest"] else ""
    return f"Harvest: {found['tokens_per_second']:,.0f} tokens a second{share}."


def _section(found: Slowdown) -> str:
    parts = [f"<h2>{escape(found['name'])}</h2><p><b>{escape(verdict(found))}</b></p>"]
    if found["control_chats"]:
        cells = (
            "".join(f"<{'td' if number else 'th'}>{escape(cell)}" for cell in row)
            for number, row in enumerate(rows(found))
        )
        parts += [_plot(found), "<table><tr>", "<tr>".join(cells), "</table>"]
        parts.append(f"<p>{escape(basis(found))} {escape(harvest(found))}</p>")
    return "".join(parts)


def _plot(found: Slowdown) -> str:
    ratios = {label: found[name] for name, label in FIGURES.items() if found[name]}
    if not ratios:
        return ""
    values = [figure[end] or 1 for figure in ratios.values() for end in ("low", "high", "bound")]
    least, most, bottom = min(0.95, *values), 1.03 * max(values), _ROW * len(ratios)

    def x(ratio: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * log(ratio / least) / log(most / least):.1f}"

    marks = [
        f'<path d="M{x(tick)} 0V{bottom}" stroke="{"#495057" if tick == 1 else "#dee2e6"}"/>'
        f'<text x="{x(tick)}" y="{bottom + 18}" text-anchor="middle">{tick:g}&times;</text>'
        for tick in (0.25, 0.5, 0.8, 1, 1.25, 1.5, 2, 3, 5, 10, 30)
        if least <= tick <= most
    ]
    for number, (label, figure) in enumerate(ratios.items()):
        y = _ROW * number + _ROW // 2
        low, middle, high = (x(figure[end]) for end in ("low", "ratio", "high"))
        marks.append(
            f'<text y="{y + 4}">{label}</text><circle cx="{middle}" cy="{y}" r="5"/>'
            f'<path d="M{low} {y}H{high}" stroke="#0b7285" stroke-width="3"/>'
        )
        if figure["bound"]:
            line = f"M{x(figure['bound'])} {y - _ROW // 2}v{_ROW}"
            marks.append(f'<path d="{line}" stroke="#c92a2a" stroke-width="2"/>')
    return (
        f'<svg viewBox="0 0 {_RIGHT + 20} {bottom + 26}" role="img" aria-label="Slowdowns">'
        f"{''.join(marks)}</svg>"
    )
