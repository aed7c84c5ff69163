"""Calling users' functions, sync or async, without holding up the event loop."""

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any


class EpisodeThread:
    """Runs an episode's sync calls in order on one thread, as objects such as SQLite connections demand.

    The thread is the episode's own and a daemon: in a pool, stuck calls would starve other episodes and block exit.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue | None = None

    async def call(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        job = partial(function, *args, **kwargs)
        try:
            result = job() if inspect.iscoroutinefunction(function) else await self._submit(job)
            return await result if inspect.isawaitable(result) else result
        except SystemExit as error:  # It would stop the event loop.
            raise RuntimeError(f"exit({error.code!r}) was called").with_traceback(error.__traceback__) from None

    def release(self) -> None:
        """Let the thread end after the calls that it has. A later call starts another."""
        if self._jobs is not None:
            self._jobs = None
            self._stop()

    async def _submit(self, job: Callable[[], Any]) -> Any:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            self._stop = weakref.finalize(self, self._jobs.put, None)
            threading.Thread(target=_serve, args=[self._jobs], name="episode", daemon=True).start()
        outcome: Future = Future()
        self._jobs.put((partial(contextvars.copy_context().run, job), outcome))
        try:
            result, error = await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            self.release()  # The call may never return, and the environment has yet to be closed.
            raise
        if error is not None:
            raise error
        return result


def _serve(jobs: SimpleQueue) -> None:
    for job, outcome in iter(jobs.get, None):
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result((job(), None))
            except BaseException as error:  # Passed as a value, since a future cannot hold StopIteration.
                outcome.set_result((None, error))
