"""Time limits for calls that share an event loop. A call that blocks the loop does not use up the others' time."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

BLOCKING_SECONDS = 0.1
"""A call that keeps the loop for this long at once blocks it."""
_TOLERATED_SECONDS = 1.0


class TimeLimit:
    """One call's limit, and how it has blocked the loop."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.timeout = seconds, asyncio.timeout(seconds)
        self.due = time.monotonic() + seconds
        """When it ends if it is given no time back."""
        self.blocked_seconds = 0.0
        self.blocked_at = ""
        """The stack of its last blocking call, where that is known."""

    @property
    def blocks(self) -> bool:
        """Whether it is at fault. It then gets no time back, or calls that all block would add up their limits."""
        return self.blocked_seconds >= min(self.seconds, _TOLERATED_SECONDS)


class TimeLimits:
    """Owns the limits that are running on one event loop."""

    def __init__(self) -> None:
        self.running: set[TimeLimit] = set()

    @asynccontextmanager
    async def enforce(self, limit: TimeLimit) -> AsyncIterator[None]:
        """As `asyncio.timeout`."""
        async with limit.timeout:
            self.running.add(limit)
            try:
                yield
            finally:
                self.running.remove(limit)

    def charge(self, blocker: TimeLimit, seconds: float) -> None:
        """Count `seconds` of a blocked loop against `blocker`, and give them back to the others."""
        blocker.blocked_seconds += seconds
        for limit in self.running:
            if limit.timeout.expired():
                continue
            if limit is blocker and limit.blocks:
                limit.timeout.reschedule(limit.due)
            elif limit is not blocker and not limit.blocks:
                limit.timeout.reschedule((limit.timeout.when() or limit.due) + seconds)
