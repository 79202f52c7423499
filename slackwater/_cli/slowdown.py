"""What control windows measured, in words."""

from typing import Any

from slackwater._cli.output import Block, Bold
from slackwater._shared.text import duration

Slowdown = dict[str, Any]

FIGURES = {
    "ttft_p50": "TTFT p50",
    "ttft_p95": "TTFT p95",
    "tpot_p50": "TPOT p50",
    "tpot_p95": "TPOT p95",
}
_CLOCKS = {
    "client": "by a client",
    "gateway": "at the gateway",
    "plugin": "inside the engine, by the plugin",
    "metrics": "from vLLM's /metrics, which show TTFT only if its median may be beyond the bound",
}
_LONGEST_WAIT_SECONDS = 86400


def verdict(found: Slowdown) -> str:
    if found["verdict"] == "within":
        return "Within the bound." if found["ttft_p50"] else "TPOT is within the bound."
    if found["verdict"] == "beyond":
        return "Beyond the bound."
    if not found["control_chats"]:
        return "No verdict: no chat was timed in a control window."
    more_s = found.get("more_seconds")
    if more_s and more_s > _LONGEST_WAIT_SECONDS:
        return "No verdict: too few chats to tell a slowdown so near the bound from it."
    return "No verdict: too few chats." + (
        f" It needs about {duration(more_s)} more." if more_s else ""
    )


def basis(found: Slowdown) -> str:
    clocks = " and ".join(_CLOCKS.get(clock, clock) for clock in found["clocks"])
    return (
        f"Chats beside batch work: {found['chats']:,}. Without: {found['control_chats']:,}. "
        f"Control windows: {found['blocks']:,}. Timed {clocks}."
    )


def rows(found: Slowdown) -> list[tuple[str, ...]]:
    table: list[tuple[str, ...]] = [
        ("CHAT", "SLOWDOWN", "95% INTERVAL", "BOUND", "WITHOUT BATCH WORK")
    ]
    for name, label in FIGURES.items():
        if ratio := found[name]:
            interval = f"{ratio['low']:.2f} to {ratio['high']:.2f}"
            bound = f"{ratio['bound']:.2f}" if ratio["bound"] else "none"
            alone = milliseconds(ratio["control_seconds"])
            table.append((label, f"{ratio['ratio']:.2f}", interval, bound, alone))
        else:
            table.append((label, "not measured", "", "", ""))
    return table


def describe_slowdown(found: Slowdown) -> list[Block]:
    return [Bold(verdict(found)), *([rows(found), basis(found)] if found["control_chats"] else [])]


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.1f} ms"
