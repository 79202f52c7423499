"""The governor decides what batch work may be sent, and what must pause. It does no I/O.

`docs/governor.md` explains the model behind it.
"""

from app.governor.governor import Governor
from app.governor.pacing import Pacing

__all__ = ["Governor", "Pacing"]
