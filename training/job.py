"""A run in the background of a notebook or a script."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Literal

from dataflow.collector import collecting_rarely
from storage.errors import RunError
from training.config.loading import Recipe, load_config
from training.workers.head_start import head_start

if TYPE_CHECKING:
    from distributed import Client

    from storage.run import Run
    from training.session import Session


def start(config: Recipe = None, *overrides: str, client: Client | None = None) -> Job:
    """Check the input, then train in the background. The arguments are `load_config`'s.

        job = training.start("quickstart", "run.steps=10", client=client)
        job.wait()
        job.run.metrics()

    Without a `client` or `cluster.address`, the job starts a cluster of its own.
    """
    loaded = load_config(config, *overrides)
    with ExitStack() as early, collecting_rarely():
        if client is None:
            early.enter_context(head_start(loaded))
        from training.driver import prepare

        driver = prepare(loaded, client)
        driver.session.cleanup.enter_context(early.pop_all())
    return Job(driver.session, driver.run)


class Job:
    """A run in the background. It owns a thread and an event loop, so it does not disturb a notebook's."""

    def __init__(self, session: Session, work: Callable[[], Awaitable[None]]) -> None:
        self._session = session
        self._error: BaseException | None = None
        self._run: Run | None = None
        self._over = threading.Event()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(session.run(work))
        threading.Thread(target=self._main, name="rollbook", daemon=True).start()

    def _main(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop):
                self._loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self._over.set()

    def __repr__(self) -> str:
        progress = self._session.progress
        return f"<Job {self._session.folder.url}: {self.status}, step {progress.step} of {progress.steps}>"

    def _repr_html_(self) -> str:
        from storage.views.overview import Overview
        from storage.views.pages import render

        session, status = self._session, self.status
        facts = {"Now": session.progress.doing} if status == "running" else {}
        facts |= {"Error": str(self._error)} if self._error else {}
        run = Overview(self.run._now()) if session.opened.is_set() else None
        dashboard = status == "running" and session.progress.dashboard
        return render("cell.html", run=run, path=session.folder.url, status=status, facts=facts, dashboard=dashboard)

    @property
    def status(self) -> Literal["running", "finished", "stopped", "failed"]:
        if not self._over.is_set():
            return "running"
        return "failed" if self._error else "stopped" if self._task.cancelled() else "finished"

    @property
    def run(self) -> Run:
        """The run directory. It exists once the model has loaded, which this waits for."""
        from storage.run import Run

        while not self._session.opened.wait(0.05):
            if self._over.is_set() and not self._session.opened.is_set():
                raise self._error or RunError("the job was stopped before it had made its run directory")
        self._run = self._run or Run(self._session.folder.url)
        return self._run

    def wait(self, timeout: float | None = None, show: bool = True) -> Run:
        """Wait for the job to end, showing its progress, and return its run. Raises what it failed with.

        After `timeout` seconds it raises TimeoutError, and the job goes on.
        """
        from training.monitoring.display import follow

        if not (follow(self._session.progress, self._over, timeout) if show else self._over.wait(timeout)):
            raise TimeoutError(f"{self!r} did not end within {timeout} s")
        if self._error:
            raise self._error
        return self.run

    def stop(self) -> None:
        """Stop at once, and return when the workers are free. Starting the same config again resumes."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(lambda: self._task.cancelling() or self._task.cancel())
        self._over.wait()
