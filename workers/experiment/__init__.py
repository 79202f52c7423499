"""Take control windows, time the chats, and set the allowance by what they show. It is pure."""

from workers.experiment.switchback import Switchback

__all__ = ["Switchback"]
