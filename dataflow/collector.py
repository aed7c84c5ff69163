"""Keeps Python's garbage collector away from the 400,000 objects that importing torch and transformers makes.

They never become garbage. Yet looking at them is a seventh of the time to import them, and each later full collection
stops the process for a third of a second.
"""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

_RARELY = 200_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For a block that imports large packages. The collector stays on, since the block may run a user's code."""
    usual, *older = gc.get_threshold()
    # A block that is inside another, or beside it on a second thread, leaves the threshold to that one.
    if usual == _RARELY:
        yield
        return
    gc.set_threshold(_RARELY, *older)
    try:
        yield
    finally:
        gc.set_threshold(usual, *older)


class Freezer:
    """Owns a worker's `gc.freeze`, and knows whether a member's objects were frozen along with the imports.

    A frozen model would never be freed, so then everything is thawed when a member closes. Otherwise the imports stay
    frozen from one run to the next, unless the process is `borrowed` and is to be left as it was found.
    """

    def __init__(self) -> None:
        self.borrowed = True
        self._frozen: Literal["nothing", "imports", "members"] = "nothing"

    @contextmanager
    def building(self, alone: bool) -> Iterator[None]:
        """Around the building of a member, one at a time. It is `alone` if the process holds no other."""
        if alone and self._frozen == "nothing" and not self.borrowed:
            gc.collect()
            gc.freeze()
            self._frozen = "imports"
        modules = len(sys.modules)
        with collecting_rarely():
            yield
            if len(sys.modules) > modules or self._frozen != "imports":
                gc.freeze()
                self._frozen = "members"

    def collect(self) -> None:
        """Free what a closed member has left."""
        if self._frozen == "members":
            self._frozen = "nothing"
            gc.unfreeze()
        gc.collect()


def trim_heap() -> None:
    """Give the heap's free pages back to the system, where the C library can."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
