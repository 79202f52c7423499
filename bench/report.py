"""A benchmark's figures: as data, as a table and as a plot."""

from pathlib import Path
from typing import Any

from bench.arms import ALONE, OURS, Arm
from bench.results import METRICS, PERCENTILES, Run, summarise

Rows = list[dict[str, Any]]

_COLOURS = {"slackwater": "#0b7285", "gateway": "#2b8a3e", "plugin": "#5f3dc4", "fixed": "#868e96"}


def rows_of(runs: dict[Arm, Run], start: float | None = None, end: float = 0.0) -> Rows:
    """For the whole run, or for a stretch of it."""
    full = next(run.batch_rate for arm, run in runs.items() if arm.kind == "batch")
    parts = {arm: run if start is None else run.between(start, end) for arm, run in runs.items()}
    return [
        {"arm": arm.name, "kind": arm.kind, **summarise(run, parts[ALONE], full)}
        for arm, run in parts.items()
        if run.seconds and (start is None or arm.kind != "batch")
    ]


def table(rows: Rows) -> str:
    """Chat alone in milliseconds, and the other arms as multiples of it."""
    columns = [f"{metric}_p{rank}" for metric in METRICS for rank in PERCENTILES]
    columns = [name for name in columns if any(name in row["latency"] for row in rows)]
    lines = [["", "harvest", "waste", *(name.replace("_", " ") for name in columns)]]
    for row in rows:
        cells = [row["latency"].get(name) for name in columns]
        if row["kind"] == "alone":
            shown = [f"{cell['seconds'] * 1000:.1f} ms" if cell else "" for cell in cells]
            lines.append([row["arm"], "", "", *shown])
            if all(not cell or cell["slowdown_interval"] == [1, 1] for cell in cells):
                continue
        shown = [f"{cell['slowdown']:.2f}" if cell and cell["slowdown"] else "" for cell in cells]
        name = "  against itself" if row["kind"] == "alone" else row["arm"]
        waste = "" if row["waste"] is None else f"{row['waste']:.1%}"
        lines.append([name, f"{row['harvest'] or 0:.1%}", waste, *shown])
        if any(cells):
            lines.append(["  95% interval", "", "", *map(_interval, cells)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in lines
    )


def _interval(cell: dict[str, Any] | None) -> str:
    low, high = cell["slowdown_interval"] if cell else (None, None)
    return f"{low:.2f}-{high:.2f}" if low else ""


def plot(rows: Rows, title: str, bound: float | None, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    points = [row for row in rows if row["kind"] != "alone" and row["worst_slowdown"]]
    sweep = [row for row in points if row["kind"] == "fixed"]
    axes.plot(*_coordinates(sweep), "-", color=_COLOURS["fixed"], linewidth=1)
    for row in points:
        ours = row["kind"] in OURS
        colour = _COLOURS.get(row["kind"], "#c92a2a")
        (x,), (y,) = _coordinates([row])
        axes.plot(x, y, "D" if ours else "o", color=colour, markersize=8 if ours else 4)
        label = row["arm"].split()[-1] if row in sweep[:-1] else row["arm"]
        rise = {"gateway": 8, "plugin": 8, "flood": 6}.get(row["kind"], -11)
        axes.annotate(label, (x, y), (4, rise), textcoords="offset points", color=colour, size=9)
    if bound:
        axes.axvspan(1, bound, color="#2b8a3e", alpha=0.08, linewidth=0)
    axes.set_xscale("log")
    most = 2.2 * max([2.0, *_coordinates(points)[0]])
    ticks = [tick for tick in (1, 1.25, 2, 3, 5, 10, 30, 100, 300, 1000) if tick < most]
    axes.set_xticks(ticks, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in ticks])
    axes.minorticks_off()
    axes.set(xlim=(0.97, most), ylim=(0, 105), title=title, ylabel="Harvest, % of batch alone")
    axes.set_xlabel("Chat's slowdown: the worst of TTFT and TPOT, at p50 and p95")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def _coordinates(rows: Rows) -> tuple[list[float], list[float]]:
    return [row["worst_slowdown"] for row in rows], [100 * (row["harvest"] or 0) for row in rows]
