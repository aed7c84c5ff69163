"""The processes in which reward functions run, so that one that hangs or crashes can be ended.

Each process is fed by a thread of its own. Sync functions share as few processes as keep up; async ones share one.
"""

import os
import sys
import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import Any

from rollout.records import Score
from rollout.rewards.child import TIMED_OUT, Request
from rollout.rewards.functions import Setup
from rollout.rewards.process import ScorerProcess
from storage.dumps import recorder
from storage.errors import RunError

_PATIENCE = 1.0
"""Seconds that a sync call waits in the queue before another process is started."""
_BATCH_SECONDS = 0.02
"""Sync calls are sent this much work at a time: cheap ones share a round trip, and slow ones spread over processes."""


@dataclass
class _Job:
    """A request that is queued or running."""

    request: Request
    group: dict[int, list[Score] | None]
    """The results of the requests that were submitted with this one, by id."""
    done: Future[list[Score]]
    queued: float = field(default_factory=time.monotonic)

    def finish(self, scores: list[Score]) -> None:
        self.group[self.request.id] = scores
        if all(reversed(self.group.values())):
            with suppress(InvalidStateError):  # Nobody waits for it any more.
                self.done.set_result([score for scores in self.group.values() for score in scores or ()])

    def fail(self, why: str) -> None:
        self.finish([Score(None, error=why)] * len(self.request.samples))


class Pool:
    """Owns the scorer processes and the queues of calls, and runs each call under the time limit.

    A call that hangs or kills its process fails alone; the others run again. A process that leaks memory is replaced
    between calls.
    """

    def __init__(self, setup: Setup, max_concurrent: int) -> None:
        self._setup, self._max_concurrent = setup, max_concurrent
        self.kinds: Future[list[tuple[bool, bool]]] = Future()
        """Whether each function takes a group and whether it is async, or a RunError if they do not load."""
        self.kinds.set_running_or_notify_cancel()
        self._changed = threading.Condition()
        self._queues: dict[bool, deque[_Job]] = {False: deque(), True: deque()}
        self._threads: list[threading.Thread] = []
        self._closed = self._has_leaked = False
        self._seconds: dict[int, float] = {}
        """Each function's slowest recent call."""
        # Processes for sync functions that may still be added, and whether one is starting.
        self._spare, self._growing = max(2, min(16, os.cpu_count() or 1)) - 1, False
        self._spawn(self._first)

    def submit(self, requests: list[Request]) -> Future[list[Score]]:
        """The scores of all the requests' samples, in order. `kinds` must be known."""
        kinds, group, done = self.kinds.result(), dict.fromkeys(each.id for each in requests), Future[list[Score]]()
        tags = recorder.current()
        with self._changed:
            if self._closed:
                raise RunError("the scorer is closed")
            for number, request in enumerate(requests):
                if tags.url:
                    # Dumps are filed by the call's number in its group, whichever process runs it.
                    own = tags._replace(role=f"{tags.role}-reward", rank=f"{tags.rank}.{number}")
                    request = request._replace(tags=own)
                _, is_async = kinds[request.function]
                self._queues[is_async].append(_Job(request, group, done))
            self._changed.notify_all()
        return done

    def close(self) -> None:
        """Fail what is unfinished, and wait until every process has gone."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        for is_async in self._queues:
            self._fail_queued(is_async, "the scorer was closed")

    def _spawn(self, target: Any, *args: Any) -> None:
        with self._changed:
            if not self._closed:
                thread = threading.Thread(target=target, args=args, name="scorer", daemon=True)
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _start(self, async_only: bool = False) -> tuple[ScorerProcess, list[tuple[bool, bool]]]:
        """A process that has loaded the functions, however long that takes, and their kinds."""
        try:
            process = ScorerProcess(self._setup, async_only)
            while not (messages := process.exchange([])) and not self._closed:
                pass
        except (OSError, EOFError) as error:
            raise RunError(f"the process for {', '.join(self._setup.specs)} did not start: {error}") from None
        outcome, detail = [*messages, ["failed", "the scorer was closed"]][0]
        if outcome == "failed":
            process.end(grace=0)
            raise RunError(detail)
        return process, detail

    def _first(self) -> None:
        try:
            process, kinds = self._start()
        except RunError as error:
            self.kinds.set_exception(error)
            return
        self.kinds.set_result(kinds)
        is_async, *other = sorted({is_async for _, is_async in kinds})
        if other:
            self._spawn(self._keep, None, not is_async)
        self._keep(process, is_async)

    def _keep(self, process: ScorerProcess | None, is_async: bool) -> None:
        """Keep one process serving a queue until the pool closes."""
        while process or not self._closed:
            try:
                self._feed(process or self._start(is_async)[0], is_async, idle_limit=None)
            except RunError as error:
                with self._changed:
                    self._changed.wait_for(lambda: self._queues[is_async] or self._closed)
                self._fail_queued(is_async, str(error))
            process = None

    def _assist(self) -> None:
        """Serve the sync queue with one more process, until that is ended or no longer needed."""
        # If it does not start, as when the user's file claims a port, the pool stays at its size.
        with suppress(RunError):
            process, _ = self._start()
            self._growing = False
            self._feed(process, is_async=False, idle_limit=120)
            with self._changed:
                self._spare += 1

    def _feed(self, process: ScorerProcess, is_async: bool, idle_limit: float | None) -> None:
        """Give `process` work until it hangs, dies, leaks or idles too long, or the pool closes. Then end it."""
        queue, timeout = self._queues[is_async], self._setup.timeout
        # An async call is cancelled by its own process at the time limit, so silence for longer means a blocked loop.
        limit = timeout + 1 if is_async else timeout
        sent: dict[int, _Job] = {}
        running, failure, stack, leaks = -1, "", "", False
        ready = heard = time.monotonic()
        while not self._closed:
            if not sent:
                # Only now is it known that the memory did not belong to calls under way.
                if leaks:
                    self._warn_of_leak()
                    break
                with self._changed:
                    wanted = self._changed.wait_for(lambda: queue or self._closed, idle_limit)
                if not wanted or process.process.poll() is not None:
                    break
                heard = time.monotonic()
            with self._changed:
                room = self._max_concurrent - len(sent) if is_async else 0 if sent else self._batch_size()
                jobs = self._take(queue, 0 if leaks else room)
            sent |= {job.request.id: job for job in jobs}
            # Judged before the read, so that a pause of this thread is not taken for the function's.
            overdue = time.monotonic() - heard > limit
            try:
                messages = process.exchange([job.request for job in jobs])
            except EOFError as error:
                failure = f"ended its process: {error}"
                break
            for kind, running, *result in messages:
                if kind == "unwritten":
                    recorder.report(*result)
                if kind in ("done", "unblocked"):
                    heard, overdue = time.monotonic(), False
                if kind == "done" and running in sent:
                    job, (scores, seconds, leaks) = sent.pop(running), result
                    function = job.request.function
                    self._seconds[function] = max(seconds, 0.98 * self._seconds.get(function, 0))
                    job.finish([Score(*score) for score in scores])
            if sent and overdue:
                failure, stack = TIMED_OUT.format(timeout), process.stop()
                break
            if not is_async:
                self._grow(ready)
        if failure and sent:
            job = sent.pop(running if running in sent else next(iter(sent)))
            job.fail(f"{stack}{self._setup.specs[job.request.function]} {failure}")
        with self._changed:
            queue.extendleft(reversed(sent.values()))
            self._changed.notify_all()
        process.end(grace=0 if failure else 1 if sent else 10)

    def _warn_of_leak(self) -> None:
        if not self._has_leaked:
            self._has_leaked = True
            names = ", ".join(self._setup.specs)
            message = f"The process for {names} keeps growing, and is replaced from time to time. No score is lost."
            print(message, file=sys.stderr, flush=True)

    def _batch_size(self) -> int:
        spent = accumulate(self._seconds.get(job.request.function, _BATCH_SECONDS) for job in self._queues[False])
        return max(1, len(list(takewhile(lambda seconds: seconds < _BATCH_SECONDS, spent))))

    def _grow(self, ready: float) -> None:
        with self._changed:
            queue = self._queues[False]
            late = queue and time.monotonic() - max(queue[0].queued, ready) > _PATIENCE
            if late and self._spare and not self._growing:
                self._spare, self._growing = self._spare - 1, True
                self._spawn(self._assist)

    def _take(self, queue: deque[_Job], count: int) -> list[_Job]:
        """The next `count` jobs, less those that nobody waits for any more."""
        with self._changed:
            jobs = [queue.popleft() for _ in range(min(count, len(queue)))]
        return [job for job in jobs if not job.done.cancelled()]

    def _fail_queued(self, is_async: bool, why: str) -> None:
        for job in self._take(self._queues[is_async], sys.maxsize):
            job.fail(why)
