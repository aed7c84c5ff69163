"""The driver's side of the generators: work goes to the least loaded, and is issued again if its worker fails."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from dataflow.errors import WorkerError
from dataflow.group import WorkerGroup
from dataflow.placement import GENERATOR, Worker
from rollout.worker import Batch, WorkerSetup, WrittenBatch
from storage import tables
from storage.errors import RunError
from storage.writer import FencedError
from training.workers.cluster import FailurePolicy, RunCluster

RECRUIT_SECONDS = 1.0
# An asynchronous run has a task for each group. Scoring that is this quick does not get a second one.
LINGER_SECONDS = 0.05


@dataclass(eq=False)
class Member:
    worker: Worker
    group: WorkerGroup
    load: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Generators:
    """Some workers that hold the same weights. With `grows`, every suitable worker that appears is taken in."""

    def __init__(
        self,
        site: RunCluster,
        budget: FailurePolicy,
        role: str,
        workers: Sequence[Worker],
        cls: type,
        setup: WorkerSetup,
        grows: bool,
    ) -> None:
        self._site, self._budget, self._role, self._cls, self._setup = site, budget, role, cls, setup
        self._first, self._grows = list(workers), grows
        self.size = len(workers)
        self.version = 0
        self._paths: list[str] = []
        self._asleep = False
        self._members: list[Member] = []
        self._joining = 0
        self._weights = asyncio.Lock()
        self._lost_at: list[float] = []
        self.essential = role == GENERATOR
        """Whether the run ends when these have used up their restarts. Otherwise only their work fails."""
        self._given_up: RunError | None = None
        self._idle, self._idle_since = 0.0, time.monotonic()

    @property
    def present(self) -> int:
        """How many there are now. `size` is how many were laid out, which decides how a synchronous step is cut."""
        return len(self._members)

    async def start(self) -> None:
        workers, self._first = self._first, []
        await asyncio.gather(*(self._join(worker, expected=True) for worker in workers))

    async def recruit(self, tasks: asyncio.TaskGroup) -> None:
        """For as long as the run lasts, replace workers that are lost."""
        while not self._given_up:
            await asyncio.sleep(RECRUIT_SECONDS)
            for member in [member for member in self._members if not self._site.cluster.alive(member.worker)]:
                await self._ask(member, "sleep")
            missing = self.size - len(self._members) - self._joining
            if self._grows or missing > 0:
                free = await self._site.free(self._role, share=missing > 0)
                for worker in free[:missing] if missing > 0 else free:
                    self._site.held[self._role].add(worker)
                    tasks.create_task(self._join(worker))

    async def roll(self, batch: Batch, alone: bool) -> WrittenBatch:
        """Sample, score and write `batch`. If `alone`, it shares its engine with no other such batch."""
        while True:
            member = await self._least_loaded()
            # A new name for each attempt, so a late write by a worker given up for dead is never the one committed.
            batch = replace(batch, path=tables.new_path(f"trajectories/{batch.split}", batch.version))
            self._count(member, len(batch.draws))
            try:
                async with member.turn if alone else nullcontext():
                    one = member.group[0]
                    if batch.split == "eval":
                        return await self._site.call(member.group, one.evaluate(batch))
                    written = await self._site.call(member.group, one.generate(batch, 0 if alone else LINGER_SECONDS))
                    return written or await self._site.call(member.group, one.score(batch.path))
            except WorkerError as error:
                await self._drop(member, error)
            finally:
                self._count(member, -len(batch.draws))

    async def update(self, version: int, paths: Sequence[str]) -> list[str]:
        """Move every generator to `version`. Returns the files that a newcomer no longer needs."""
        async with self._weights:
            old = self._paths if paths else []
            self.version, self._paths, self._asleep = version, list(paths) or self._paths, False
            await asyncio.gather(*(self._ask(m, "update", version, self._site.folder, paths) for m in self._members))
        return old

    async def withdraw(self, under: str) -> list[str]:
        """Stop giving newcomers the weights' files `under` a path, and return them. The next update must bring more."""
        async with self._weights:
            old = [path for path in self._paths if path.startswith(f"{under}/")]
            self._paths = [path for path in self._paths if path not in old]
        return old

    async def sleep(self) -> None:
        """Give the GPUs that generators share with the trainer over to it."""
        if not self._asleep and self._site.layout.shared:
            self._asleep = True
            await asyncio.gather(*(self._ask(member, "sleep") for member in self._members if member.worker.gpus))

    async def flush(self) -> None:
        for member in list(self._members):
            try:
                await self._site.call(member.group, member.group.flush())
            except WorkerError as error:
                if "RunError" in error.kinds:
                    raise RunError(error.cause) from None

    def idle_seconds(self) -> float:
        """How long the average generator has had nothing to do, since this was last asked."""
        self._count(None, 0)
        idle, self._idle = self._idle, 0.0
        return idle

    def _count(self, member: Member | None, change: int) -> None:
        now = time.monotonic()
        self._idle += (now - self._idle_since) * sum(not m.load for m in self._members) / max(1, len(self._members))
        self._idle_since = now
        if member:
            member.load += change

    async def _ask(self, member: Member, method: str, *args: object) -> None:
        try:
            await self._site.call(member.group, getattr(member.group, method)(*args))
        except WorkerError as error:
            await self._drop(member, error)

    async def _least_loaded(self) -> Member:
        waited = 0.0
        while not self._members:
            if self._given_up:
                raise self._given_up
            if waited > self._site.config.timeout:
                raise self._budget.give_up(f"no {self._role} is left, and none came within {waited:.0f} s")
            await asyncio.sleep(0.05)
            waited = 0.0 if self._joining else waited + 0.05
        return min(self._members, key=lambda member: member.load)

    async def _join(self, worker: Worker, expected: bool = False) -> None:
        site = self._site
        threads = site.layout.threads(self._role, worker)
        group = WorkerGroup(
            site.cluster, [worker], self._role, self._cls, self._setup, self._role, len(self._members) + self._joining,
            threads, worker.gpus, site.layout.shared,
        )  # fmt: skip
        site.groups.add(group)
        member = Member(worker, group)
        self._joining += 1
        try:
            await site.call(group, group.ready)
            async with self._weights:
                if self.version:
                    await site.call(group, group.update(self.version, site.folder, self._paths))
                if self._asleep:
                    await site.call(group, group.sleep())
                self._members.append(member)
        except WorkerError as error:
            self._members.append(member)
            await self._drop(member, error)
        else:
            if not expected:
                took = time.monotonic() - self._lost_at.pop(0) if self._lost_at else 0.0
                site.record(self._role, str(worker), f"joined at version {self.version}", recovered_in=took)
        finally:
            self._joining -= 1

    async def _drop(self, member: Member, error: WorkerError) -> None:
        if member not in self._members:
            return
        self._members.remove(member)
        self._lost_at.append(time.monotonic())
        try:
            self._budget.record(error)
        except RunError as verdict:
            if self.essential or isinstance(verdict, FencedError):
                raise
            self._given_up = verdict
        await self._site.discard(member.group, error)
        self._site.held[self._role].discard(member.worker)
