"""The dispatcher's only source of time, so that a test can skip ahead instead of waiting."""

import asyncio
import time
from contextlib import suppress


class Clock:
    now = staticmethod(time.monotonic)
    sleep = staticmethod(asyncio.sleep)
    timeout = staticmethod(asyncio.timeout)

    def restart(self, timeout: asyncio.Timeout, seconds: float) -> None:
        if not timeout.expired():
            timeout.reschedule(asyncio.get_running_loop().time() + seconds)

    async def wait(self, event: asyncio.Event, seconds: float) -> None:
        """Wait until the event is set or the time is up, and then clear the event."""
        with suppress(TimeoutError):
            async with self.timeout(seconds):
                await event.wait()
        event.clear()
