"""The worker's side of a worker group: it holds each member, and runs the calls on it."""

import asyncio
import ctypes
import gc
import inspect
import operator
import os
import pickle
import socket
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import cloudpickle
from dask.system import CPU_COUNT
from distributed import Worker, get_worker, secede

from dataflow import devices

LEASE_SECONDS = 0.5
_members: dict[str, "Member"] = {}
_building = threading.Lock()


class Member:
    """One object. Its plain methods run on one thread, and its async methods on one event loop.

    It lives for as long as the task that made it, `key`, is wanted. So a driver that dies leaves nothing behind.
    """

    def __init__(self, worker: Worker, key: str, owner: str) -> None:
        self.worker, self.key, self.owner = worker, key, owner
        self.target: Any = None
        self.closed = threading.Event()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=key)
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        _members[key] = self
        threading.Thread(target=self._serve, name=key, daemon=True).start()

    def build(self, factory: Callable[[], Any]) -> None:
        self._thread.submit(lambda: setattr(self, "target", factory())).result()

    def call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if path == "parameter_count":
            return sum(parameter.numel() for parameter in self.target.module.parameters())
        method = operator.attrgetter(path)(self.target)
        if inspect.iscoroutinefunction(method):
            return asyncio.run_coroutine_threadsafe(method(*args, **kwargs), self._loop).result()
        result = self._thread.submit(method, *args, **kwargs).result()
        # `module.eval()` returns the module, which must not travel.
        return None if result is getattr(method, "__self__", None) else result

    def close(self) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._closing.set)
        self.closed.wait()

    def _serve(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._live())
        finally:
            self._thread.shutdown(wait=False, cancel_futures=True)
            self.target = None
            del _members[self.key]
            _tidy(self.worker)
            self.closed.set()

    async def _live(self) -> None:
        while self.key in self.worker.state.tasks and not self._closing.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), LEASE_SECONDS)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        # A plain method cannot be cancelled, only asked to give up.
        getattr(self.target, "interrupt", lambda: None)()
        closing = await self._loop.run_in_executor(self._thread, lambda: getattr(self.target, "close", lambda: None)())
        if inspect.isawaitable(closing):
            await closing


_found: dict[str, tuple[Any, str | None]] = {}


def _borrow(worker: Worker) -> None:
    """A worker that paused itself for its memory would never run the call that frees it."""
    manager = worker.memory_manager
    _found.setdefault(worker.address, (manager.memory_pause_fraction, os.environ.get(devices.VARIABLE)))
    manager.memory_pause_fraction = False


def _tidy(worker: Worker) -> None:
    gc.collect()
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
    if worker.address in _found and not any(member.worker is worker for member in list(_members.values())):
        worker.memory_manager.memory_pause_fraction, visible = _found.pop(worker.address)
        os.environ.pop(devices.VARIABLE, None)
        os.environ.update({} if visible is None else {devices.VARIABLE: visible})


async def describe(dask_worker: Worker) -> dict[str, Any]:
    owners = {member.owner for member in list(_members.values()) if member.worker is dask_worker}
    gpus = await asyncio.to_thread(devices.visible_gpus)
    return {"host": socket.gethostname(), "pid": os.getpid(), "cores": CPU_COUNT, "gpus": gpus, "owners": owners}


def create(key: str, owner: str, session: str, gpus: tuple[str, ...], payload: bytes) -> bytes:
    """Make a member. Those that an earlier session of the same owner left on this worker go first."""

    def make() -> None:
        worker = get_worker()
        for other in list(_members.values()):
            if other.worker is worker and other.owner == owner and session not in other.key:
                other.close()
        _borrow(worker)
        member = Member(worker, key, owner)
        # Two threads that import the same large packages can deadlock, or see them half made.
        with _building:
            devices.isolate(gpus)
            member.build(lambda: pickle.loads(payload)())

    return _report(make)


def call(key: str, path: str, payload: bytes) -> bytes:
    return _report(lambda: _members[key].call(path, *pickle.loads(payload)))


def close(key: str) -> bytes:
    return _report(lambda: member.close() if (member := _members.get(key)) else None)


def apply(payload: bytes) -> bytes:
    """Run a function that needs no member."""
    return _report(lambda: pickle.loads(payload)())


def _report(work: Callable[[], Any]) -> bytes:
    """Results and errors travel as bytes: Dask cannot serialise bf16 tensors, nor every exception."""
    # The task only waits, so it must not hold one of the worker's few threads.
    secede()
    try:
        return cloudpickle.dumps((work(), None))
    except BaseException as error:
        kinds = tuple(kind.__name__ for kind in type(error).__mro__)
        return pickle.dumps((None, (str(error) or kinds[0], traceback.format_exc(), kinds)))
