"""The cluster of one run: which workers it has, what they may be used for, and what happens when they fail."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from distributed import Client

from dataflow import devices
from dataflow.cluster import Cluster
from dataflow.errors import WorkerError, WorkerLostError
from dataflow.group import WorkerGroup
from dataflow.placement import (
    GENERATOR,
    TRAINER,
    Layout,
    Needs,
    Worker,
    assign_roles,
    local_specs,
    trainer_order,
    usable,
)
from storage.errors import InputError, RunError
from storage.events import Event, Incident
from storage.folder import Folder, unique
from training.config.keys import ClusterConfig
from training.monitoring.progress import Progress
from training.provenance import source_version
from training.workers.connecting import open_cluster, wait_for_workers

T = TypeVar("T")


class RunCluster:
    def __init__(
        self, cluster: Cluster, layout: Layout, config: ClusterConfig, folder: Folder, progress: Progress
    ) -> None:
        self.cluster, self.layout, self.config, self.folder, self.progress = cluster, layout, config, folder, progress
        self.held = {role: set(workers) for role, workers in layout.roles.items()}
        self.groups: set[WorkerGroup] = set()
        self.commit: Callable[[Event], None] | None = None
        """Records incidents, once there is a run to record them in."""
        self._vetted: dict[Worker, bool] = {worker: True for workers in self.held.values() for worker in workers}

    async def call(self, group: WorkerGroup, future: Future[T]) -> T:
        """The result of a call on `group`. Workers that take longer than the limit are given up."""
        answer = asyncio.wrap_future(future)
        try:
            if not (await asyncio.wait([answer], timeout=self.config.call_timeout))[0]:
                for worker in group.workers:
                    self.cluster.evict(worker, f"it hung for {self.config.call_timeout:g} s (cluster.call_timeout)")
            return await answer
        finally:
            answer.cancel()

    async def close(self, group: WorkerGroup) -> None:
        await asyncio.wrap_future(group.close())
        self.groups.discard(group)

    async def discard(self, group: WorkerGroup, error: WorkerError) -> None:
        """Close a group that has failed. After a CUDA error, its process can never use the device again."""
        if "CUDA error" in error.cause and not out_of_memory(error):
            await asyncio.wrap_future(self.cluster.evict(group.workers[error.rank], error.cause))
        await self.close(group)

    async def free(self, role: str, share: bool = True) -> list[Worker]:
        """Live workers that could take `role` now. Unless they may `share`, they have no other role."""
        found = usable(await asyncio.wrap_future(self.cluster.workers()))
        sharing = {GENERATOR, TRAINER} - {role} if share and self.layout.shared else set()
        taken = {worker for name, workers in self.held.items() if name not in sharing for worker in workers}
        free = [worker for worker in found if worker not in taken]
        if role != TRAINER and not sharing:
            # The trainer forms again only at its next call, and has first claim on one worker for each dead rank.
            dead = sum(not self.cluster.alive(worker) for worker in self.held[TRAINER])
            free = [worker for worker in free if worker not in trainer_order(free, dead)[:dead]]
        width = {len(worker.gpus) for worker in self.layout.roles[role]}
        free = [worker for worker in free if worker.may(role) and len(worker.gpus) in width]
        for worker in (worker for worker in free if worker not in self._vetted):
            try:
                await _vet(self.cluster, worker, self.folder, "run.json")
                self._vetted[worker] = True
            except (InputError, WorkerError) as error:
                self._vetted[worker] = False
                self.progress.warn(f"{error}. It is not used.")
        return [worker for worker in free if self._vetted[worker]]

    def record(self, role: str, worker: str | None, message: str, recovered_in: float | None = None) -> None:
        step = min(self.progress.step + 1, self.progress.steps)
        if self.commit:
            self.commit(Incident(step=step, role=role, worker=worker, message=message, recovered_in=recovered_in))
        self.progress.warn(f"step {step}: {role}{f' on {worker}' if worker else ''}: {message}")


class FailurePolicy:
    """Decides whether a run outlives a worker's failure."""

    def __init__(self, site: RunCluster) -> None:
        self._site = site
        self._count = 0
        self._first: str | None = None
        self._lost: set[str] = set()
        self._last: tuple[int, str] | None = None

    def record(self, error: WorkerError) -> None:
        """Record `error`, and raise if it ends the run."""
        site, step = self._site, self._site.progress.step + 1
        if "InputError" in error.kinds:
            raise InputError(error.cause)
        if "DamageError" in error.kinds:
            raise RunError(error.cause)
        if isinstance(error, WorkerLostError):
            # A worker with two roles dies once.
            if error.worker in self._lost:
                return
            self._lost.add(error.worker)
        self._count += 1
        self._first = self._first or f"at step {step}, {error}"
        site.record(error.role, error.worker, error.cause)
        if "OSError" in error.kinds:
            raise RunError(f"at step {step}, {error.role} on {error.worker}: {error.cause}\n{RESUME}")
        if not isinstance(error, WorkerLostError) and not out_of_memory(error):
            if self._last == (step, error.cause):
                raise self.give_up("the same failure came back after a restart")
            self._last = (step, error.cause)
        if self._count > site.config.max_restarts:
            raise self.give_up(f"{self._count} failure(s), and cluster.max_restarts is {site.config.max_restarts}")

    def give_up(self, why: str) -> RunError:
        return RunError(f"{why}. The first failure was {self._first}" if self._first else why)


RESUME = "Nothing committed is lost: mend the cause, then run the same command to resume."


def out_of_memory(error: WorkerError) -> bool:
    return bool({"OutOfMemoryError", "MemoryError"} & set(error.kinds)) or "allocate memory" in error.cause


@asynccontextmanager
async def open_run_cluster(
    config: ClusterConfig, client: Client | None, needs: Needs, folder: Folder, owner: str, progress: Progress
) -> AsyncIterator[RunCluster]:
    """Start or join a cluster, and lay `needs` out on it."""
    with open_cluster(config, client, owner, lambda: local_specs(needs, devices.visible_gpus())) as cluster:
        layout = await wait_for_workers(cluster, config, needs, lambda workers: assign_roles(needs, workers))
        if not cluster.processes:
            await _vet_all(cluster, [worker for workers in layout.roles.values() for worker in workers], folder)
        if not cluster.processes or config.dashboard is not False:
            progress.dashboard = cluster.client.dashboard_link
            progress.note(f"Dashboard: {progress.dashboard}")
        progress.note(f"Layout: {layout}")
        site = RunCluster(cluster, layout, config, folder, progress)
        try:
            yield site
        except BaseException:
            # Our own workers are simply killed.
            site.groups = set() if cluster.processes else site.groups
            raise
        finally:
            await asyncio.gather(*map(site.close, list(site.groups)))


async def _vet_all(cluster: Cluster, workers: Sequence[Worker], folder: Folder) -> None:
    """Check borrowed workers with a file where the run is to be, leaving no trace of it."""
    probe = f".probe-{unique()}"
    with folder.provisional():
        try:
            folder.write(probe, b"")
        except OSError as error:
            raise InputError(f"{folder.url} cannot be written: {error.strerror or error}") from None
        try:
            await asyncio.gather(*(_vet(cluster, worker, folder, probe) for worker in set(workers)))
        finally:
            with suppress(OSError):
                folder.remove([probe])


async def _vet(cluster: Cluster, worker: Worker, folder: Folder, path: str) -> None:
    try:
        theirs = await asyncio.wrap_future(cluster.apply(worker, "check", source_version))
    except WorkerLostError:
        raise
    except WorkerError as error:
        theirs = f"none that works ({error.cause})"
    if theirs != (ours := source_version()):
        raise InputError(f"worker {worker} has another Rollbook: {theirs}, where the driver has {ours}")
    try:
        cause = await asyncio.wrap_future(cluster.apply(worker, "check", _unreachable, folder.url, path))
    except WorkerError as error:
        cause = error.cause
    if cause:
        raise InputError(f"worker {worker} cannot reach the run directory {folder.url}: {cause}")


def _unreachable(url: str, path: str) -> str | None:
    return "it sees another folder, or none; use a shared one or a bucket" if Folder(url).get(path) is None else None
