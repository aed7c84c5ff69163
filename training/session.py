"""One driver's hold on a run directory: taken once all else is ready, and given up with a word on how it ended."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress

from dataflow.errors import SchedulerLostError, WorkerError
from storage.dumps import recorder
from storage.errors import RunError
from storage.events import Ended, Record
from storage.folder import Folder
from storage.history import History
from storage.writer import FencedError, Writer
from training.monitoring.progress import Progress
from training.workers.cluster import RESUME, RunCluster


class Session:
    def __init__(self, folder: Folder, steps: int) -> None:
        self.folder, self.progress = folder, Progress(steps=steps)
        self.opened = threading.Event()
        self.afterwards = ExitStack()
        self._writer: Writer | None = None

    def open(self, record: Record, site: RunCluster) -> tuple[Writer, History]:
        self._writer = writer = Writer(self.folder, record)
        site.commit, history = writer.commit, writer.take_history()
        self.progress.step = history.step
        self.opened.set()
        return writer, history

    async def run(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do `work`, which closes its workers before it returns. So no file appears after the last sweep."""
        with self.afterwards:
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
            except (OSError, SchedulerLostError, WorkerError) as error:
                self._end(Ended(status="failed", error=str(error)))
                raise RunError(f"{self.folder.url}: {error}\n{RESUME}") from error
            except Exception as error:
                self._end(Ended(status="failed", error=str(error)))
                raise
            finally:
                recorder.configure(None)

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
