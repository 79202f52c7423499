"""Completion windows, such as `24h`, `7d` or `1h30m`."""

from app.http.durations import parse_duration


def window_seconds(window: str) -> int:
    return parse_duration(window, param="completion_window", most_days=30)
