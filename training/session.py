"""One driver's hold on a run directory: taken once all else is ready, and given up with a word on how it ended."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress

from dataflow.errors import SchedulerLostError, WorkerError
from storage.dumps import recorder
from storage.errors import InputError, RunError
from storage.events import Ended, Record
from storage.folder import Folder
from storage.history import History
from storage.writer import FencedError, Writer
from training.monitoring.progress import Progress
from training.workers.cluster import RunCluster


class Session:
    """Owns a driver's progress and its writer, and commits how the driver ended."""

    def __init__(self, folder: Folder, steps: int, history: History | None = None) -> None:
        """`history` is that of the run to resume, if `folder` holds one."""
        self.folder, self.history = folder, history
        self.progress = Progress(steps=steps, step=history.step if history else 0)
        self.opened = threading.Event()
        """Set once the run directory can be read."""
        self.cleanup = ExitStack()
        """Closed last of all, once the end is committed."""
        self._writer: Writer | None = None

    def open(self, record: Record, cluster: RunCluster) -> Writer:
        """Make the run, or take it over."""
        self._writer = Writer(self.folder, record, self.history)
        self.history, cluster.commit = self._writer.history, self._writer.commit
        self.progress.step = self.history.step
        self.opened.set()
        return self._writer

    async def run(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do `work`, which closes its workers before it returns. So no file appears after the last sweep."""
        with self.cleanup:
            try:
                await work()
                recorder.flush()
                if self._writer:
                    self._writer.end(Ended(status="finished"))
            except FencedError:
                raise
            except asyncio.CancelledError:
                with suppress(FencedError):
                    self._end(Ended(status="stopped"))
                raise
            except Exception as error:
                self._end(Ended(status="failed", error=str(error)))
                way_on = self.way_on()
                if isinstance(error, OSError | SchedulerLostError | WorkerError):
                    raise RunError(f"{self.folder.url}: {error}\n{way_on}".rstrip()) from error
                if way_on and isinstance(error, InputError | RunError):
                    error.args = (f"{error}\n{way_on}",)
                elif way_on:
                    error.add_note(way_on)
                raise
            finally:
                recorder.configure(None)

    def way_on(self) -> str:
        """How to go on after a failure, if there is a run to go on with."""
        if not self.history or not self.history.record.trains:
            return ""
        return f"Nothing committed is lost. Mend the cause, and go on with: {self.history.resume_command()}"

    def _end(self, event: Ended) -> None:
        try:
            if self._writer:
                self._writer.end(event)
        except FencedError:
            # That is the true cause of a failure: the newer driver has swept this one's unfinished files away.
            raise
        except (OSError, RunError):
            # The store may be what has failed.
            pass


class _Over(Exception):
    pass


@asynccontextmanager
async def background() -> AsyncIterator[asyncio.TaskGroup]:
    """Tasks that are cancelled when the block ends. The first error of any of them ends the block."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
            raise _Over
    except BaseExceptionGroup as group:
        if errors := [error for error in group.exceptions if not isinstance(error, _Over)]:
            raise errors[0] from errors[0].__cause__
