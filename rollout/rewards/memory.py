"""Telling a reward function that leaks memory from one that loads a model."""

import heapq

import psutil

LEAK_BYTES = 512 * 2**20
_LOADS = 4


class LeakDetector:
    """Owns the history of a process's memory, from when its functions were imported.

    What is loaded once comes in a few large rises, however late. A leak is what the process gains besides those, and
    it counts once it is both over `LEAK_BYTES` and larger than all that was loaded.
    """

    def __init__(self, imported: int) -> None:
        self._imported = self._peak = imported
        self._largest_rises = [0] * _LOADS

    def leaks(self, size: int) -> bool:
        """Take the process's size after a call."""
        if size > self._peak:
            heapq.heappushpop(self._largest_rises, size - self._peak)
            self._peak = size
        loaded = self._imported + sum(self._largest_rises)
        return size - loaded > max(LEAK_BYTES, loaded)


def private_bytes(process: psutil.Process) -> int:
    """Resident memory without mapped files, which a model reads in bit by bit and the system can take back."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)
