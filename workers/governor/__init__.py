"""Decide how many batch requests may be open at a backend. Nothing here does I/O or reads a clock.

`limiter` gives the limit, from what `chat` has seen of chat and `costs` has learned of the engine.
`governor` starts and closes requests to meet it, and leaves the `reserves` free. An engine with
the plugin paces itself, and `plugin` keeps it supplied. `pacing` chooses between the two.
"""

from workers.governor.pacing import Pacing

__all__ = ["Pacing"]
