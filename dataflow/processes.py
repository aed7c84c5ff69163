"""Worker processes on this machine: started on their own devices, restarted when they die, and ended with us."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from dataflow import devices
from dataflow.environment import users_environment
from dataflow.guarded import GuardedProcess, for_worker
from dataflow.placement import Spec

# Dask's profiler and tick wake 150 times a second, and each time one of a CPU's compute threads holds up the rest.
QUIET = {"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "1s"}
_ENVIRONMENT = {f"DASK_{key.upper().replace('.', '__')}": str(value) for key, value in QUIET.items()}
_ENVIRONMENT["PYTHONUNBUFFERED"] = "1"
# For a CPU's tensors: one heap, in huge pages, that is never given back. Faulting pages in again was a third of a
# step. With its caches of small blocks on, glibc cannot merge what aligned allocations leave, and the heap grows.
_MALLOC = ("arena_max=1", "mmap_max=0", f"trim_threshold={1 << 40}", "hugetlb=1", "tcache_count=0", "mxfast=0")
ON_A_CPU = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _MALLOC)}
# By default an OpenMP thread spins for milliseconds at each barrier. If another program has taken its partner's core,
# it then keeps the only one on which that partner could finish.
ON_A_CPU["GOMP_SPINCOUNT"] = "300"


class Processes:
    """Owns one worker process for each spec. `restart(spec, exit_status)` says whether to replace one that ends."""

    def __init__(self, specs: Sequence[Spec], settings: dict[str, Any], restart: Callable[[Spec, int], bool]) -> None:
        self.count, self._settings, self._restart = len(specs), settings, restart
        self._running: dict[str, GuardedProcess] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._waiting = {spec: early.process for spec in specs if (early := _early.pop(spec, None))}
        self._threads = [threading.Thread(target=self._keep, args=(spec,), daemon=True) for spec in specs]
        for thread in self._threads:
            thread.start()

    def cpu_seconds(self) -> dict[str, float]:
        """The processor time that each worker has used, by its name."""
        used = {}
        for name, process in list(self._running.items()):
            with suppress(psutil.Error):
                used[name] = sum(psutil.Process(process.pid).cpu_times()[:2])
        return used

    def kill(self, name: str, pid: int | None = None) -> None:
        """End a worker, if it is one of these and still has `pid`. It is then replaced."""
        with self._lock:
            if (process := self._running.get(name)) and pid in (None, process.pid):
                process.kill()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._running.values():
                process.kill()
        for thread in self._threads:
            thread.join()
        while self._waiting:
            _discard(self._waiting.popitem()[1])

    def _keep(self, spec: Spec) -> None:
        while True:
            with self._lock:
                if self._closed:
                    return
                process = self._running[spec.name] = self._start(spec)
            threading.Thread(target=_forward, args=(process,), daemon=True).start()
            status = process.wait()
            with self._lock:
                process.end()
                del self._running[spec.name]
            if self._closed or not self._restart(spec, status):
                return

    def _start(self, spec: Spec) -> GuardedProcess:
        process = self._waiting.pop(spec, None) or _launch(spec)
        assert process.stdin
        own = {"name": spec.name, "resources": spec.resources, "local_directory": process.scratch}
        with suppress(OSError), process.stdin:
            print(json.dumps(self._settings | own), file=process.stdin)
        return process


@dataclass
class _Early:
    """A process that waits for its settings, and the environment and working directory that it was started in."""

    process: GuardedProcess
    surroundings: tuple[dict[str, str], str]


_early: dict[Spec, _Early] = {}


@contextmanager
def start_early(imports: Mapping[Spec, Sequence[str]]) -> Iterator[None]:
    """Start a process for each spec, which imports its modules while there is not yet a scheduler for it to join.

    A `Processes` that is made in the block takes such a process instead of starting one. The rest end with the block.
    An inner block keeps those of an outer one, unless they would now be started in other surroundings.
    """
    try:
        for spec, modules in imports.items():
            early, surroundings = _early.pop(spec, None), _surroundings(spec)
            # A user's file may have set a variable or extended sys.path in the meantime, and workers inherit both.
            if early and early.surroundings != surroundings:
                _discard(early.process)
                early = None
            _early[spec] = early or _Early(_launch(spec, modules), surroundings)
        yield
    finally:
        for spec in imports:
            if early := _early.pop(spec, None):
                _discard(early.process)


def _discard(process: GuardedProcess) -> None:
    with process:
        process.end()


def _surroundings(spec: Spec) -> tuple[dict[str, str], str]:
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    defaults = _ENVIRONMENT | ({} if spec.gpus else ON_A_CPU)
    users = users_environment() | {devices.VARIABLE: ",".join(spec.gpus)}
    ours = {name: value for name, value in defaults.items() if name not in users} | {"PYTHONPATH": path}
    return for_worker(users, ours), os.getcwd()


def _launch(spec: Spec, modules: Sequence[str] = ()) -> GuardedProcess:
    environment, _ = _surroundings(spec)
    return GuardedProcess(
        [sys.executable, "-P", "-m", "dataflow.worker", *modules, spec.name],
        scratch=tempfile.mkdtemp(prefix="rollbook-"),
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )


def _forward(process: GuardedProcess) -> None:
    """What a worker prints goes through `sys.stderr`, which a notebook or a live display may have replaced."""
    assert process.stdout
    with process.stdout:
        for line in process.stdout:
            with suppress(OSError, ValueError):
                sys.stderr.write(line)
