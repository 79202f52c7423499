"""What a dispatcher asks how much to send. Nothing here does I/O or reads a clock.

An engine with the plugin paces itself, and `plugin` keeps it supplied. Any other is paced by
`workers.governor`. `choice` picks between the two.
"""

from workers.pacing.choice import Pacing

__all__ = ["Pacing"]
