"""Public ids."""

import secrets
import time


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can go on after an id whose object has been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"
