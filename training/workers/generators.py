"""The driver's side of the generators: work goes to the least loaded, and is issued again if its worker fails."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from dataflow.errors import WorkerError
from dataflow.group import WorkerGroup
from dataflow.placement import EVALUATOR, Worker
from rollout.player import Batch, WorkerSetup, WrittenBatch
from rollout.weights.updates import Export, Handover, Update
from storage import tables
from storage.errors import RunError
from storage.events import Part
from storage.writer import FencedError
from training.workers.cluster import RunCluster
from training.workers.episodes import EngineFailure, lend
from training.workers.failures import Attempts, FailurePolicy, WorkError, belongs_to, is_bad_input

T = TypeVar("T")
REPLACE_SECONDS = 1.0
POLL_SECONDS = 0.05
# An asynchronous run has a task for each group. Scoring that is this quick does not get a second one.
LINGER_SECONDS = 0.05


@dataclass(eq=False)
class _Generator:
    worker: Worker
    group: WorkerGroup
    load: int = 0
    """How many groups it is playing."""
    exclusive: asyncio.Lock = field(default_factory=asyncio.Lock)
    current: bool = True
    """Whether it holds the pool's weights. One that came when they could no longer be had waits for the next."""
    draining: bool = False
    """Whether it is to get no more work."""
    address: str = ""
    """Where episode workers reach its engine."""


class GeneratorPool:
    """Generators that hold the same weights. It owns who they are, their loads, and the version that a newcomer gets.

    With `grows`, every suitable worker that appears is taken in. Otherwise only lost ones are replaced.
    With `players`, a pool of episode workers, the generators only sample. That pool is one of these too.
    """

    def __init__(
        self,
        cluster: RunCluster,
        policy: FailurePolicy,
        *,
        role: str,
        workers: Sequence[Worker],
        cls: type,
        setup: WorkerSetup,
        grows: bool,
        players: "GeneratorPool | None" = None,
    ) -> None:
        self._cluster, self._policy, self._role = cluster, policy, role
        self._cls, self._setup, self._grows, self._players = cls, setup, grows, players
        self.size = len(workers)
        """How many were laid out."""
        self.shares = max(self.size, players.size if players else 0)
        """How many batches keep every worker busy. This, and never who is alive, cuts a synchronous step."""
        self.essential = role != EVALUATOR
        """Whether the run ends when these have used up their restarts. Otherwise only their work fails."""
        self.takes_turns = cluster.layout.takes_turns(role)
        """Whether these share their workers with another role."""

        self._unstarted = list(workers)
        self._generators: list[_Generator] = []
        self._joining = 0
        self._has_loaded = False
        """Whether any has loaded the model. From then on, a worker that cannot is itself at fault."""
        self._lost_at: list[float] = []
        self._given_up: RunError | None = None

        self.version = 0
        self.send_again: Callable[[], Awaitable[None]] | None = None
        """Loads the present version once more, when no generator is left that holds it."""
        self._update: Update | None = Update()
        """What they hold. None if that can no longer be had."""
        self._weights_lock, self._sending_again = asyncio.Lock(), asyncio.Lock()
        self._asleep = False
        self._idle, self._idle_since = 0.0, time.monotonic()

    @property
    def live(self) -> int:
        """How many there are now."""
        return len(self._generators)

    @property
    def workers(self) -> list[Worker]:
        return [generator.worker for generator in self._generators]

    def take(self, workers: Sequence[Worker], tasks: asyncio.TaskGroup) -> None:
        """Grow by `workers`, which load the model in the background."""
        self.size += len(workers)
        for worker in workers:
            tasks.create_task(self._take_in(worker, expected=True))

    def drain(self, workers: Sequence[Worker]) -> None:
        for generator in self._generators:
            generator.draining |= generator.worker in workers

    def is_drained(self, workers: Sequence[Worker]) -> bool:
        return not any(generator.load for generator in self._generators if generator.worker in workers)

    async def give_up(self, workers: Sequence[Worker]) -> None:
        """Shrink by `workers`, which are drained."""
        self._count_idle_time()
        leaving = [generator for generator in self._generators if generator.worker in workers]
        self._generators = [generator for generator in self._generators if generator not in leaving]
        self.size -= len(workers)
        await asyncio.gather(*(self._cluster.close(generator.group) for generator in leaving))
        self._cluster.assigned[self._role].difference_update(workers)

    async def start(self) -> None:
        """Load the starting model on each worker that was laid out, unless that is done."""
        workers, self._unstarted = self._unstarted, []
        await asyncio.gather(*(self._take_in(worker, expected=True) for worker in workers))

    async def replace_lost(self, tasks: asyncio.TaskGroup) -> None:
        """For as long as the run lasts, take in workers for those that are lost."""
        cluster = self._cluster
        while not self._given_up:
            await asyncio.sleep(REPLACE_SECONDS)
            for generator in [g for g in self._generators if not cluster.dask.alive(g.worker)]:
                # Nothing has told the policy of one that died while idle. Any call on it fails with the cause.
                await self._call_or_drop(generator, generator.group.sleep())
            missing = self.size - self.live - self._joining
            if self._grows or missing > 0:
                free = await cluster.free_workers(self._role, share=missing > 0)
                # The trainer has the memory in which a newcomer would load its model.
                free = [worker for worker in free if not (self._asleep and worker.gpus)]
                for worker in free[:missing] if missing > 0 else free:
                    cluster.assigned[self._role].add(worker)
                    tasks.create_task(self._take_in(worker))

    async def generate(self, batch: Batch, *, exclusive: bool) -> WrittenBatch:
        """Sample, score and write `batch`. If `exclusive`, it shares its engine with no other such batch.

        Raises WorkError if the batch itself seems to be what fails.
        """
        if self._players:
            return await self._with_retries(batch, partial(self._lend_for, self._players))
        return await self._with_retries(batch, partial(self._generate_on, exclusive))

    async def teach(self, batch: Batch, part: Part) -> WrittenBatch:
        """In a pool of teachers: write `part` again with their logprobs. Raises WorkError as `generate` does."""

        async def work(teacher: _Generator, attempt: Batch) -> WrittenBatch:
            async with teacher.exclusive:
                return await self._cluster.call(teacher.group, teacher.group[0].teach(attempt, part))

        return await self._with_retries(batch, work)

    def are_all_on(self, worker: Worker) -> bool:
        """Whether these take turns with the trainer on `worker`, and there are none elsewhere."""
        return self.takes_turns and all(generator.worker == worker for generator in self._generators)

    def all_hold(self, update: Update | None) -> bool:
        return update is self._update and all(generator.current for generator in self._generators)

    async def load_weights(self, version: int, update: Update | None) -> None:
        """Wake every generator, at `version`. With no `update`, the weights are those of the version before."""
        async with self._weights_lock:
            new = None if update is self._update else update
            self.version, self._update, self._asleep = version, update or self._update, False
            await asyncio.gather(*(self._load_on(generator, new) for generator in self._generators))

    async def wake(self) -> None:
        """With the weights that they had. On a CPU nothing has been moved, so nothing need be called."""
        async with self._weights_lock:
            self._asleep = False
            await asyncio.gather(*(self._load_on(one, None) for one in self._generators if one.worker.gpus))

    async def release_export(self) -> None:
        """If they hold a saved model, no newcomer reads its files after this."""
        async with self._weights_lock:
            if self._update and isinstance(self._update.source, Export):
                self._update = None

    async def sleep(self) -> None:
        """Give the GPUs that these share with another role over to it."""
        if self.takes_turns and not self._asleep:
            self._asleep = True
            # A newcomer that is loading its model goes to sleep by itself, once it has.
            awake = [generator for generator in self._generators if generator.worker.gpus]
            await asyncio.gather(*(self._call_or_drop(generator, generator.group.sleep()) for generator in awake))
            while self._joining and any(worker.gpus for worker in self._cluster.assigned[self._role]):
                await asyncio.sleep(POLL_SECONDS)

    async def flush(self) -> None:
        """Wait for the dumps that are still being written. The run is over, so a lost worker no longer matters."""
        for generator in list(self._generators):
            try:
                await self._cluster.call(generator.group, generator.group.flush())
            except WorkerError as error:
                if "RunError" in error.kinds:
                    raise RunError(error.cause) from None

    async def capacity(self, length: int) -> int | None:
        """How many sequences of `length` tokens the smallest cache holds, of those whose generator can say."""
        calls = [self._cluster.call(g.group, g.group[0].capacity(length)) for g in self._generators]
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return min((answer for answer in answers if isinstance(answer, int)), default=None)

    def idle_seconds(self) -> float:
        """How long the average generator has had nothing to do, since this was last asked."""
        self._count_idle_time()
        idle, self._idle = self._idle, 0.0
        return idle

    def _add_load(self, generator: _Generator, groups: int) -> None:
        self._count_idle_time()
        generator.load += groups

    def _count_idle_time(self) -> None:
        now, idle = time.monotonic(), sum(not generator.load for generator in self._generators)
        self._idle += (now - self._idle_since) * idle / max(1, self.live)
        self._idle_since = now

    async def _with_retries(self, batch: Batch, work: Callable[[_Generator, Batch], Awaitable[T]]) -> T:
        attempts = Attempts(self._cluster.config.max_restarts)
        while True:
            generator = await self._least_loaded()
            # A new name for each attempt, so a late write by a worker given up for dead is never the one committed.
            batch = replace(batch, path=tables.new_path(f"trajectories/{batch.split}", batch.version))
            self._add_load(generator, len(batch.draws))
            try:
                return await work(generator, batch)
            except WorkerError as error:
                if not is_bad_input(error):
                    # What an evaluation raises, or brings on again, costs that evaluation and not the run's restarts.
                    its_own = batch.split == "eval" and (attempts.failed or belongs_to(error) == "work")
                    await self._drop(generator, error, counts=not its_own)
                if is_bad_input(error) or attempts.are_spent_by(error):
                    raise WorkError(f"a batch of {len(batch.draws)} prompt(s) was given up: {error}") from None
            finally:
                self._add_load(generator, -len(batch.draws))

    async def _generate_on(self, exclusive: bool, generator: _Generator, batch: Batch) -> WrittenBatch:
        group, linger = generator.group, 0 if exclusive else LINGER_SECONDS
        async with generator.exclusive if exclusive else nullcontext():
            if batch.split == "eval":
                return await self._cluster.call(group, group[0].evaluate(batch), queues=True)
            written = await self._cluster.call(group, group[0].generate(batch, linger), queues=True)
            return written or await self._cluster.call(group, group[0].score(batch.path), queues=True)

    async def _lend_for(self, players: "GeneratorPool", generator: _Generator, batch: Batch) -> WrittenBatch:
        """An episode worker's failure is for its own pool to mend. Only the generator's is raised here."""

        async def play(player: _Generator, batch: Batch) -> WrittenBatch | EngineFailure:
            if generator not in self._generators:
                return EngineFailure("it was lost")
            return await self._cluster.call(player.group, player.group[0].play(batch, generator.address), queues=True)

        found = await players._with_retries(batch, play)
        if isinstance(found, EngineFailure):
            raise WorkerError(self._role, 0, str(generator.worker), found.cause, found.traceback, found.kinds)
        return found

    async def _load_on(self, generator: _Generator, update: Update | None) -> None:
        if update and isinstance(update.source, Handover) and update.source.address != generator.worker.address:
            generator.current, update = False, None
        call = generator.group.update(self.version, self._cluster.folder, update or Update())
        await self._call_or_drop(generator, call)
        generator.current |= update is not None

    async def _call_or_drop(self, generator: _Generator, call: Future[Any]) -> None:
        try:
            await self._cluster.call(generator.group, call)
        except WorkerError as error:
            await self._drop(generator, error)

    async def _least_loaded(self) -> _Generator:
        waited = 0.0
        while not (current := [generator for generator in self._generators if generator.current]):
            if self._given_up:
                raise self._given_up
            if waited > self._cluster.config.timeout:
                why = f"no {self._role} is left, and none came within {waited:.0f} s{self._cluster.refusals()}"
                raise self._policy.give_up(why)
            if self._generators and self.send_again and not self._sending_again.locked():
                async with self._sending_again:
                    await self.send_again()
            await asyncio.sleep(POLL_SECONDS)
            waited = 0.0 if self._joining or self._generators else waited + POLL_SECONDS
        return min(current, key=lambda generator: (generator.draining, generator.load))

    def _take_in(self, worker: Worker, expected: bool = False) -> Coroutine[Any, Any, None]:
        """It counts as joining from now, before its task has begun."""
        self._joining += 1
        return self._join(worker, self.live + self._joining - 1, expected)

    async def _join(self, worker: Worker, rank: int, expected: bool) -> None:
        cluster = self._cluster
        group = cluster.start_group(
            [worker],
            self._role,
            self._cls,
            setup=self._setup,
            role=self._role,
            rank=rank,
            threads=cluster.layout.threads(self._role, worker),
            gpus=worker.gpus,
            shared=self.takes_turns,
        )
        generator = _Generator(worker, group)
        try:
            await cluster.call(group, group.ready)
            if self._players:
                lending = partial(lend, cluster.config.call_timeout / 2)
                generator.address = await cluster.call(group, group[0].with_engine(lending))
            async with self._weights_lock:
                if self._update is None or isinstance(self._update.source, Handover):
                    generator.current = False
                elif self.version or self._update != Update():
                    await cluster.call(group, group.update(self.version, cluster.folder, self._update))
                if self._asleep:
                    await cluster.call(group, group.sleep())
                self._generators.append(generator)
        except WorkerError as error:
            if self._has_loaded and cluster.blame_load(worker, error):
                await self._release(generator, error)
            else:
                await self._discard(generator, error, self._policy, needed=worker)
        else:
            self._has_loaded = True
            if not expected:
                took = time.monotonic() - self._lost_at.pop(0) if self._lost_at else 0.0
                cluster.record_incident(self._role, str(worker), f"joined at version {self.version}", recovered_in=took)
        finally:
            self._joining -= 1

    async def _drop(self, generator: _Generator, error: WorkerError, counts: bool = True) -> None:
        # Every call that was in flight on it fails, and only the first is reported.
        if generator in self._generators:
            self._generators.remove(generator)
            for player in self._players._generators if self._players else ():
                player.group.give_up(generator.address)
            await self._discard(generator, error, self._policy if counts else FailurePolicy(max_restarts=1))

    async def _discard(
        self, generator: _Generator, error: WorkerError, policy: FailurePolicy, needed: Hashable = None
    ) -> None:
        self._lost_at.append(time.monotonic())
        try:
            self._cluster.report_failure(error, policy, needed)
        except RunError as fatal:
            if self.essential or isinstance(fatal, FencedError):
                raise
            self._given_up = fatal
        await self._release(generator, error)

    async def _release(self, generator: _Generator, error: WorkerError) -> None:
        await self._cluster.discard(generator.group, error)
        self._cluster.assigned[self._role].discard(generator.worker)
