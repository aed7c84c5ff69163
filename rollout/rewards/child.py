"""What runs inside a scorer process.

The parent sends pickles: a `Setup` and whether only async calls will come, then lists of `Request`. The process
answers in lines of JSON:

    ["ready", [[takes_group, is_async], ...]]  or  ["failed", why]    once the functions are loaded
    ["running", id]                                                   when an async call gets the event loop
    ["unblocked", id]                                                 when it has blocked the loop, and lets go
    ["unwritten", id, why]                                            if a call's dumps have failed
    ["done", id, [[reward, components, error], ...], seconds, leaks]  one entry for each sample

On `STOP`, it writes its stack to a file of the parent's, and dies.
"""

import asyncio
import contextvars
import faulthandler
import json
import pickle
import random
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy.random
import psutil

from rollout.code import user_traceback
from rollout.limits import BLOCKING_SECONDS, TimeLimit, TimeLimits
from rollout.records import Score
from rollout.rewards import builtin
from rollout.rewards.functions import Call, Function, Setup
from rollout.rewards.memory import LeakDetector, private_bytes
from rollout.seeds import seed_globals
from rollout.text import ERROR_LENGTH, clipped
from storage.dumps import recorder
from storage.dumps.tags import Tags
from storage.errors import InputError, RunError

TIMED_OUT = "was stopped after {:g} s (reward.timeout)"
STOP = signal.SIGUSR2
_CALL: contextvars.ContextVar["_Turn"] = contextvars.ContextVar("call")


class Request(NamedTuple):
    """One call of the function with the index `function`."""

    id: int
    function: int
    samples: list[bytes]
    """Pickled one by one, so that a call that changes its arguments changes no other call's."""
    seed: int
    step: int
    tags: Tags | None = None
    """For what the call dumps; None if dumps are off."""


def main(descriptor: int, stack_file: int) -> None:
    """Serve the parent until it hangs up, then return, so that exit handlers run."""
    faulthandler.register(STOP, stack_file, all_threads=False, chain=True)
    connection = socket.socket(fileno=descriptor)
    connection.setblocking(True)
    connection.set_inheritable(False)
    with suppress(ConnectionError, EOFError):
        _Server(connection).serve()


def _seed(seed: int) -> None:
    seed_globals(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


class _Server:
    """Owns the connection to the parent, and the loaded functions."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.inbox = connection, connection.makefile("rb")
        self.setup: Setup
        self.setup, self.async_only = pickle.load(self.inbox)
        self.functions: list[Function] = []
        self.process, self.limits = psutil.Process(), TimeLimits()

    def serve(self) -> None:
        _seed(self.setup.seed)
        try:
            self.functions = self.setup.load()
        except InputError as error:
            self.send("failed", str(error))
            return
        if "math" in self.setup.specs and not self.async_only:
            builtin.math("1/2", "x + 1")  # Its imports and first parse belong to start-up, not to a sample's time.
        self.memory = LeakDetector(private_bytes(self.process))
        self.send("ready", [(function.takes_group, function.is_async) for function in self.functions])
        # A process serves one kind. Sync functions run outside any event loop, as they may start their own.
        requests = self.requests()
        for request in requests:
            if self.functions[request.function].is_async:
                with asyncio.Runner(loop_factory=lambda: _Loop(self)) as runner:
                    runner.run(self.serve_async(chain([request], requests)))
            else:
                self.call_sync(request)

    def requests(self) -> Iterator[Request]:
        with suppress(ConnectionError, EOFError, pickle.UnpicklingError):
            while True:
                yield from pickle.load(self.inbox)

    def send(self, *message: Any) -> None:
        self.connection.sendall(json.dumps(message).encode() + b"\n")

    def begin(self, request: Request) -> Call:
        samples = [pickle.loads(sample) for sample in request.samples]
        _seed(request.seed)
        recorder.use(request.tags or recorder.current()._replace(url=None))
        return Call(self.functions[request.function], samples, request.step, self.setup.max_steps)

    def flush(self, request: Request) -> None:
        """Write a call's dumps before its answer, since the process may be killed at any later call."""
        try:
            recorder.flush()
        except RunError as error:
            with suppress(ConnectionError):
                self.send("unwritten", request.id, str(error))

    def finish(self, request: Request, scores: list[Score], began: float) -> None:
        plain = [(one.reward, one.components, one.error and clipped(one.error, ERROR_LENGTH)) for one in scores]
        self.send("done", request.id, plain, time.monotonic() - began, self.leaks())

    def leaks(self) -> bool:
        return self.memory.leaks(private_bytes(self.process))

    def call_sync(self, request: Request) -> None:
        began, call = time.monotonic(), self.begin(request)
        try:
            result = call.function.call(**call.arguments())
            # A plain decorator hides that the function under it is async.
            scores = call.scores(asyncio.run(result) if asyncio.iscoroutine(result) else result)
        except BaseException as error:
            scores = [Score(None, error=user_traceback(error))] * len(call.samples)
        self.flush(request)
        self.finish(request, scores, began)

    async def serve_async(self, requests: Iterator[Request]) -> None:
        loop, hung_up = asyncio.get_running_loop(), asyncio.Event()

        def read() -> None:
            for request in requests:
                context = contextvars.Context()
                context.run(_CALL.set, _Turn(request.id))
                loop.call_soon_threadsafe(start, request, context)
            loop.call_soon_threadsafe(hung_up.set)

        def start(request: Request, context: contextvars.Context) -> None:
            tasks.add(task := loop.create_task(self.call_async(request), context=context))
            task.add_done_callback(tasks.discard)

        tasks: set[asyncio.Task[None]] = set()
        threading.Thread(target=read, daemon=True).start()
        await hung_up.wait()

    async def call_async(self, request: Request) -> None:
        began, call, limit = time.monotonic(), self.begin(request), TimeLimit(self.setup.timeout)
        _CALL.get().limit = limit
        try:
            async with self.limits.enforce(limit):
                scores = call.scores(await call.function.call(**call.arguments()))
        except BaseException as error:
            late = f"{call.function.spec} {TIMED_OUT.format(self.setup.timeout)}"
            late += f": it blocked the event loop for {limit.blocked_seconds:.1f} s" * limit.blocks
            scores = [Score(None, error=late if limit.timeout.expired() else user_traceback(error))] * len(call.samples)
        self.flush(request)
        with suppress(ConnectionError):
            self.finish(request, scores, began)


class _Turn:
    """An async call, with the state in which it left the global random generators."""

    def __init__(self, id: int) -> None:
        self.id = id
        self.limit: TimeLimit | None = None
        self.generators: tuple[Any, Any] | None = None


class _Loop(asyncio.SelectorEventLoop):
    """Notices each switch from one call's tasks to another's.

    The parent then knows whom to blame if the process hangs or dies, each call draws its own random numbers, and
    none loses the time for which another blocks.
    """

    def __init__(self, server: _Server) -> None:
        super().__init__()
        self._server, self._turn = server, _Turn(-1)

    def call_soon(self, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        return super().call_soon(self._resume, *args, context=context)

    def _resume(self, callback: Callable[..., object], *args: Any) -> None:
        turn = _CALL.get(self._turn)
        if turn is not self._turn:
            self._turn.generators = random.getstate(), numpy.random.get_state()
            self._turn = turn
            if turn.generators:
                random.setstate(turn.generators[0])
                numpy.random.set_state(turn.generators[1])
            self._server.leaks()  # Or what many calls gain side by side would look like one load.
            with suppress(ConnectionError):
                self._server.send("running", turn.id)
        began = time.monotonic()
        callback(*args)
        if (seconds := time.monotonic() - began) > BLOCKING_SECONDS and turn.limit:
            self._server.limits.charge(turn.limit, seconds)
            with suppress(ConnectionError):
                self._server.send("unblocked", turn.id)
