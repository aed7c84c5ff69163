"""`cluster.rebalance`: moves devices between the trainer and the generators, where that pays."""

import asyncio
import time
from collections import deque

from dataflow.placement import GENERATOR, TRAINER, Worker, trainer_order
from storage.events import Trained
from storage.history import History
from storage.split import WORTHWHILE, work_of
from training.checkpoints import Checkpointer
from training.config.keys import Config
from training.workers.cluster import RunCluster
from training.workers.trainer import Trainer
from training.workers.weight_sync import WeightSync

WINDOW = 3
"""How many steps a decision rests on."""
HORIZON = 50
"""A move must pay for itself within so many steps, since the answers will have changed by then."""


def why_not(config: Config, cluster: RunCluster) -> str | None:
    """Why no device of this run can move, if none can."""
    if not (config.rollout.max_staleness and config.fresh_per_step) or cluster.layout.shared:
        return "generating and training do not overlap on devices of their own"
    if config.rollout.tensor_parallel > 1:
        return "a generator spans several GPUs"
    workers = [*cluster.layout.roles[TRAINER], *cluster.layout.roles[GENERATOR]]
    if not any(worker.may(TRAINER) and worker.may(GENERATOR) for worker in workers):
        return "each worker was started for one role"
    return None


def as_last_split(config: Config, history: History | None) -> Config:
    """With the ranks of the run's last step, which roll forward to the bit, unless the user has chosen anew."""
    last = history.last_execution() if history else None
    if not (config.cluster.rebalance and history and last):
        return config
    ranks, generators, old = config.train.workers, config.rollout.workers, history.origin.config
    if (ranks, generators) != (old["train"]["workers"], old["rollout"]["workers"]):
        return config
    if generators:
        config = config.replace("rollout", workers=max(1, generators + ranks - last.ranks) if ranks else None)
    return config.replace("train", workers=last.ranks)


class Rebalancer:
    """Owns the newest steps' measurements, and the generators that are finishing their groups to become ranks.

    A move is the recovery from a failure, begun on purpose and from a fresh checkpoint, so no step is taken again.
    """

    def __init__(
        self,
        config: Config,
        cluster: RunCluster,
        trainer: Trainer,
        weight_sync: WeightSync,
        checkpointer: Checkpointer,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._cluster, self._trainer, self._weight_sync = cluster, trainer, weight_sync
        self._pool, self._checkpointer, self._tasks = weight_sync.generators, checkpointer, tasks
        self._ahead = config.rollout.max_staleness or 0
        # For the last steps there is nothing left to generate.
        self._last = config.run.steps - self._ahead
        self._recent: deque[Trained] = deque(maxlen=WINDOW)
        self._unsettled = 1
        """How many more steps say nothing about this split."""
        self._leaving: list[Worker] = []
        self._cost = 2 * trainer.load_seconds
        """Of the last move. The first is taken to need as long for its checkpoint as for loading."""

    def observe(self, outcome: Trained) -> None:
        self._unsettled -= 1
        if self._unsettled < 0:
            self._recent.append(outcome)

    async def between_steps(self, step: int) -> None:
        """`step` is the last that was trained, and its weights are on their way to the generators."""
        if not self._leaving and (change := await self._wanted_change(step)):
            if change < 0:
                await self._move(step, freed=self._movable_ranks()[change:])
            else:
                self._leaving = trainer_order(self._pool.workers, change)[:change]
                self._pool.drain(self._leaving)
        if self._leaving and self._pool.is_drained(self._leaving):
            await self._move(step, freed=[])

    async def _wanted_change(self, step: int) -> int:
        """In the number of ranks."""
        ranks, generators, unit = len(self._trainer.workers), self._pool.live, self._trainer.ranks_that_move_together
        is_whole = generators >= self._pool.size and all(map(self._cluster.may_use, self._trainer.workers))
        if len(self._recent) < WINDOW or not is_whole or not (work := work_of(self._recent)):
            return 0
        fewest = max(ranks - len(self._movable_ranks()), await self._trainer.fewest_ranks())
        most = ranks + min(generators - 1, len(trainer_order(self._pool.workers, 1)))
        choices = [ranks, *(count for count in range(fewest, most + 1) if count % unit == 0)]
        best = work.best_ranks(ranks + generators, choices)
        now, then = work.seconds(ranks, generators), work.seconds(best, ranks + generators - best)
        pays = now > WORTHWHILE * then and (now - then) * min(HORIZON, self._last - step) > self._cost
        return best - ranks if pays else 0

    def _movable_ranks(self) -> list[Worker]:
        return [worker for worker in self._trainer.workers if worker.may(GENERATOR)]

    async def _move(self, step: int, freed: list[Worker]) -> None:
        cluster, started, leaving, self._leaving = self._cluster, time.monotonic(), self._leaving, []
        with cluster.progress.phase("save"):
            await self._weight_sync.wait()
            await self._checkpointer.finish_export()
            await self._checkpointer.checkpoint(step, wait=True)
            # A rank may have been replaced meanwhile. Each worker has its new role before it loses its old one.
            freed = [worker for worker in freed if worker in self._trainer.workers]
            workers = [worker for worker in self._trainer.workers if worker not in freed] + leaving
            cluster.assigned[GENERATOR].update(freed)
            cluster.assigned[TRAINER].update(leaving)
            await self._pool.give_up(leaving)
            await self._trainer.move_to(workers)
            self._pool.take(freed, self._tasks)
            await self._trainer.start()
        self._cost, self._unsettled = time.monotonic() - started, 1
        self._recent.clear()
        split = f"{len(workers)} trainer rank(s) and {self._pool.size} generator(s)"
        cluster.progress.note(f"After step {step} there are {split}. The move took {self._cost:.1f} s.")
