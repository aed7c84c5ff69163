"""Every role but the trainer's, as a map from its name to its pools of workers."""

import asyncio
from collections.abc import Iterator, Mapping

from dataflow.placement import EPISODES, TEACHER
from rollout.player import WorkerSetup
from rollout.teacher import TeacherWorker
from rollout.worker import RolloutWorker
from storage.events import Pins
from training.workers.cluster import RunCluster
from training.workers.episodes import EpisodeWorker
from training.workers.failures import FailurePolicy
from training.workers.generators import GeneratorPool


class RolePools:
    """Owns a run's pools, and starts, maintains and ends them all alike.

    A new role is an entry in `dataflow.placement.ROLES`, a count in `Config.needs`, and a call of `add`.
    """

    def __init__(self, cluster: RunCluster, setup: WorkerSetup, classes: Mapping[str, type] | None = None) -> None:
        """`classes` says, by role, what runs on a worker if that is not a `RolloutWorker`."""
        self._cluster, self._setup, self._classes = cluster, setup, classes or {}
        self._pools: dict[str, list[GeneratorPool]] = {EPISODES: []}
        self.add(EPISODES)

    def add(self, role: str, *, at_most: int = 1, policy: FailurePolicy | None = None, grows: bool = False) -> None:
        """Divide the workers of `role` among `at_most` pools. With no `policy`, each counts its own failures."""
        workers = self._cluster.layout.roles[role]
        count, players = min(at_most, len(workers)), next(iter(self._pools[EPISODES]), None)
        self._pools[role] = [
            GeneratorPool(
                self._cluster,
                policy or FailurePolicy(self._cluster.config.max_restarts),
                role=role,
                workers=workers[number::count],
                cls=self._classes.get(role, EpisodeWorker if role == EPISODES else RolloutWorker),
                setup=self._setup.for_lending() if players else self._setup,
                grows=grows,
                players=players,
            )
            for number in range(count)
        ]

    def add_teacher(self, pins: Pins, tensor_parallel: int, policy: FailurePolicy) -> None:
        workers, setup = self._cluster.layout.roles[TEACHER], self._setup.for_teacher(pins, tensor_parallel)
        cls = self._classes.get(TEACHER, TeacherWorker)
        pool = GeneratorPool(self._cluster, policy, role=TEACHER, workers=workers, cls=cls, setup=setup, grows=False)
        self._pools[TEACHER] = [pool]

    def __getitem__(self, role: str) -> list[GeneratorPool]:
        return self._pools.get(role, [])

    def __iter__(self) -> Iterator[GeneratorPool]:
        return (pool for pools in self._pools.values() for pool in pools)

    async def start_before_trainer(self) -> None:
        """Start the pools that take turns, one after another. vLLM wants its whole share of a GPU free at its start."""
        for pool in (pool for pool in self if pool.takes_turns):
            await pool.start()
            await pool.sleep()

    async def start(self) -> None:
        await asyncio.gather(*(pool.start() for pool in self))

    def replace_lost(self, tasks: asyncio.TaskGroup) -> None:
        for pool in self:
            tasks.create_task(pool.replace_lost(tasks))

    async def sleep(self) -> None:
        """Give the trainer the GPUs that it shares."""
        for pool in self:
            await pool.sleep()

    async def flush(self) -> None:
        for pool in self:
            await pool.flush()
