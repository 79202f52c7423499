"""The governor decides what batch work may be sent, and what must pause. It does no I/O.

`docs/governor.md` explains the model behind it.
"""

from workers.governor.governor import Governor
from workers.governor.pacing import Pacing

__all__ = ["Governor", "Pacing"]
