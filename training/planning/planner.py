"""Where a step's plan comes from: fresh groups, replayed ones, or both."""

import asyncio
from typing import Protocol

from storage.events import Execution, Planned
from storage.folder import Folder
from storage.history import History
from storage.ledger import write_ledger
from storage.plan import Plan
from storage.writer import Writer
from training.inputs import Inputs
from training.planning.assembly import make_plan
from training.planning.curriculum import Curriculum
from training.planning.feed import Feed, FreshGroups
from training.planning.replay import Replay
from training.planning.selection import Selection
from training.workers.cluster import RunCluster
from training.workers.generators import GeneratorPool


class PlanSource(Protocol):
    """What the loop gets its plans from.

    It is made before the cluster starts, so that it can refuse bad input. It keeps no config until `start` gives it the
    run's resolved one.
    """

    async def start(
        self,
        inputs: Inputs,
        writer: Writer,
        cluster: RunCluster,
        generators: GeneratorPool | None,
        tasks: asyncio.TaskGroup,
    ) -> None:
        """Take up where the writer's history ends. That is still whole, and is compacted once the loop runs."""

    async def plan(self, step: int) -> tuple[Planned, Plan]:
        """Write a step's plan and ledger, and return the event that will commit them."""

    def execution(self, step: int) -> Execution | None:
        """How the step is to be executed, if not as the config says."""

    def release(self) -> None:
        """The generators hold one more version."""


class Planner:
    """The `PlanSource` of a run that makes its own plans. It owns the feed, curriculum, selection and replay."""

    def __init__(self, inputs: Inputs, folder: Folder, history: History | None) -> None:
        """Checks the queries and the other runs that the config names. `history` is that of a run to resume."""
        config = inputs.config
        self._selection = Selection(config.train.objective.advantage, inputs.code, config.filter.groups)
        self._curriculum = Curriculum(config, len(inputs.prompts)) if inputs.prompts else None
        self._replay = Replay(inputs, self._selection, folder) if config.replayed_per_step else None
        if self._replay and not inputs.prompts:
            self._replay.check_offline(history)
        self._feed: Feed | None = None

    async def start(
        self,
        inputs: Inputs,
        writer: Writer,
        cluster: RunCluster,
        generators: GeneratorPool | None,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._inputs, self._history, self._progress = inputs, writer.history, cluster.progress
        if self._replay:
            self._replay.resume(writer.history)
            await self._replay.copy_in(cluster, writer)
        if self._curriculum and generators:
            self._curriculum.resume(writer.history, (prompt.id for prompt in inputs.prompts or ()))
            self._feed = Feed(
                inputs,
                writer,
                generators,
                selection=self._selection,
                curriculum=self._curriculum,
                progress=cluster.progress,
                tasks=tasks,
            )

    async def plan(self, step: int) -> tuple[Planned, Plan]:
        with self._progress.phase("generate"):
            fresh = await self._feed.take(step) if self._feed else FreshGroups(cursor=self._history.cursor)
        with self._progress.phase("plan"):
            verdicts, groups = list(fresh.verdicts), [verdict.group for verdict in fresh.verdicts]
            if self._replay:
                verdicts += self._replay.take(step)
                self._replay.observe(groups)
            retired, restored = self._curriculum.observe(groups, fresh.cursor) if self._curriculum else ([], [])
            counts = {
                "skipped_prompts": float(fresh.overlong),
                "retired_prompts": self._curriculum.retired if self._curriculum else 0,
            }
            plan = make_plan(step, self._inputs.config, self._inputs.code, verdicts, counts)
            planned = Planned(
                step=step,
                plan=plan.write(self._history.folder),
                ledger=write_ledger(self._history.folder, step, verdicts),
                cursor=fresh.cursor,
                retired=retired,
                restored=restored,
            )
        return planned, plan

    def execution(self, step: int) -> None:
        return None

    def release(self) -> None:
        if self._feed:
            self._feed.release()
