"""The cluster of one run: which workers it has, which role each serves, and the calls on them."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from distributed import Client

from dataflow import devices
from dataflow.cluster import Cluster
from dataflow.errors import WorkerError, WorkerLostError
from dataflow.group import WorkerGroup
from dataflow.placement import (
    GENERATOR,
    TEACHER,
    TRAINER,
    Layout,
    Needs,
    Worker,
    assign_roles,
    local_specs,
    trainer_order,
    usable,
)
from storage.errors import InputError
from storage.events import Event, Incident
from storage.folder import Folder
from storage.history import RECORD
from training.config.keys import ClusterConfig
from training.monitoring.progress import Progress
from training.workers.checks import check_worker, check_workers
from training.workers.connecting import open_cluster, wait_for_workers
from training.workers.failures import FailurePolicy, belongs_to, is_bad_input, ruins_process

T = TypeVar("T")
LOADS_TRIED = 3


class RunCluster:
    """A run's share of a Dask cluster. It owns which workers each role has now, and every worker group on them."""

    def __init__(
        self, dask: Cluster, layout: Layout, config: ClusterConfig, folder: Folder, progress: Progress
    ) -> None:
        self.dask, self.layout, self.config, self.folder, self.progress = dask, layout, config, folder, progress
        self.assigned = {role: set(workers) for role, workers in layout.roles.items()}
        """As `layout.roles`, after the losses and replacements so far."""
        self.commit: Callable[[Event], None] | None = None
        """Records incidents, once there is a run to record them in."""
        self._groups: set[WorkerGroup] = set()
        self._checked = {worker for workers in self.assigned.values() for worker in workers}
        self._failed_loads: Counter[Worker] = Counter()
        self._refused: dict[Worker, str] = {}

    def start_group(
        self, workers: Sequence[Worker], role: str, cls: Callable[..., Any], /, **arguments: Any
    ) -> WorkerGroup:
        """A copy of `cls` on each of `workers`. It lives until it is closed, or the run ends."""
        group = WorkerGroup(self.dask, workers, role, cls, **arguments)
        self._groups.add(group)
        return group

    async def call(self, group: WorkerGroup, future: Future[T], queues: bool = False) -> T:
        """The result of a call on `group`. Workers that take longer than the limit are given up.

        A call that `queues` on a generator may take any time, for as long as the generator makes progress.
        """
        answer = asyncio.wrap_future(future)
        limit = left = self.config.call_timeout
        try:
            while left > 0 and not (await asyncio.wait([answer], timeout=left))[0]:
                left = limit - await self._stalled_seconds(group) if queues else 0
            if not answer.done():
                for worker in group.workers:
                    self.dask.evict(worker, f"it hung for {limit:g} s (cluster.call_timeout)")
            return await answer
        finally:
            answer.cancel()

    async def apply(self, name: str, function: Callable[..., T], *args: Any) -> T:
        """Call `function` on one of the trainer's workers, so that the rows it moves do not pass through the driver."""
        return await asyncio.wrap_future(self.dask.apply(next(iter(self.assigned[TRAINER])), name, function, *args))

    async def close(self, group: WorkerGroup) -> None:
        await asyncio.wrap_future(group.close())
        self._groups.discard(group)

    async def close_all(self) -> None:
        await asyncio.gather(*map(self.close, list(self._groups)))

    async def discard(self, group: WorkerGroup, error: WorkerError) -> None:
        """Close a group that has failed with `error`."""
        if ruins_process(error):
            await asyncio.wrap_future(self.dask.evict(group.workers[error.rank], error.cause))
        await self.close(group)

    async def free_workers(self, role: str, share: bool = True) -> list[Worker]:
        """Live workers that could take `role` now. Unless they may `share`, they have no other role."""
        if role == TEACHER and self.layout.takes_turns(role):
            hosts = self.assigned[GENERATOR] - self.assigned[TEACHER]
            return [worker for worker in hosts if self.may_use(worker)]
        found = usable(await asyncio.wrap_future(self.dask.workers()), role)
        shares_with = self.layout.may_share_with(role) if share else set()
        taken = {worker for name, workers in self.assigned.items() if name not in shares_with for worker in workers}
        free = [worker for worker in found if worker not in taken and worker not in self._refused]
        if role != TRAINER and TRAINER not in shares_with:
            # The trainer forms again only at its next call, and has first claim on one worker for each dead rank.
            dead = sum(not self.may_use(worker) for worker in self.assigned[TRAINER])
            claimed = trainer_order(free, dead)[:dead]
            free = [worker for worker in free if worker not in claimed]
        widths = {len(worker.gpus) for worker in self.layout.roles[role]}
        return [w for w in free if w.may(role) and len(w.gpus) in widths and await self._passes_check(w, role)]

    def report_failure(self, error: WorkerError, policy: FailurePolicy, needed: Hashable = None) -> None:
        """Carry out what `policy` decides about `error`: log it, and raise if that is the end."""
        decision = policy.record(error, self.progress.step + 1, needed)
        if decision.is_incident:
            self.record_incident(error.role, error.worker, error.cause)
        if isinstance(decision.fatal, InputError) and self.config.address:
            # The driver has found nothing wrong with the same input, so this machine may be what differs.
            raise InputError(f"{error.role} on {error.worker}: {error.cause}")
        if decision.fatal:
            raise decision.fatal

    def blame_load(self, worker: Worker, error: WorkerError) -> bool:
        """`worker` could not load what another has. Say whether that is its own fault, and so costs the run nothing.

        One that lacks something is refused at once, and any other after a few tries.
        """
        if belongs_to(error) == "worker" or "DamageError" in error.kinds:
            return False
        self._failed_loads[worker] += 1
        if is_bad_input(error) or self._failed_loads[worker] >= LOADS_TRIED:
            self._refuse(worker, error.role, error.cause)
        else:
            self.record_incident(error.role, str(worker), error.cause)
        return True

    def may_use(self, worker: Worker) -> bool:
        return self.dask.alive(worker) and worker not in self._refused

    def refusals(self) -> str:
        """The end of a message about a lack of workers."""
        return "".join(f"; {worker} was refused ({cause})" for worker, cause in list(self._refused.items())[-3:])

    def record_incident(self, role: str, worker: str | None, message: str, recovered_in: float | None = None) -> None:
        step = min(self.progress.step + 1, self.progress.steps)
        if self.commit:
            self.commit(Incident(step=step, role=role, worker=worker, message=message, recovered_in=recovered_in))
        self.progress.warn(f"step {step}: {role}{f' on {worker}' if worker else ''}: {message}")

    async def _stalled_seconds(self, group: WorkerGroup) -> float:
        """How long a generator has made no progress. One that cannot say so has stalled for good."""
        patience = max(self.config.heartbeat_timeout, self.config.call_timeout / 10)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(group[0].stalled_seconds()), patience)
        except (TimeoutError, WorkerError):
            return math.inf

    async def _passes_check(self, worker: Worker, role: str) -> bool:
        if worker not in self._checked and worker not in self._refused:
            try:
                # Until the run is made, it has no file to look for.
                if self.commit is None:
                    await check_workers(self.dask, [worker], self.folder)
                else:
                    await check_worker(self.dask, worker, self.folder, RECORD)
                self._checked.add(worker)
            except WorkerLostError:
                return False
            except (InputError, WorkerError) as error:
                self._refuse(worker, role, str(error))
        return worker not in self._refused

    def _refuse(self, worker: Worker, role: str, cause: str) -> None:
        if worker not in self._refused:
            self._refused[worker] = cause
            self.record_incident(role, str(worker), f"{cause}. It is not used.")


@asynccontextmanager
async def open_run_cluster(
    config: ClusterConfig, needs: Needs, *, client: Client | None, folder: Folder, owner: str, progress: Progress
) -> AsyncIterator[RunCluster]:
    """Start or join a cluster, and lay `needs` out on it. Workers that serve another `owner` are left alone."""
    with open_cluster(config, client, owner, lambda: local_specs(needs, devices.visible_gpus())) as dask:
        borrowed = not dask.processes
        layout = await wait_for_workers(dask, config, needs, lambda workers: assign_roles(needs, workers))
        if borrowed:
            await check_workers(dask, [worker for workers in layout.roles.values() for worker in workers], folder)
        if borrowed or config.dashboard is not False:
            progress.dashboard = dask.client.dashboard_link
            progress.note(f"Dashboard: {progress.dashboard}")
        progress.note(f"Layout: {layout}")
        cluster = RunCluster(dask, layout, config, folder, progress)
        try:
            yield cluster
        except BaseException:
            # Our own workers are simply killed.
            if borrowed:
                await cluster.close_all()
            raise
        await cluster.close_all()
