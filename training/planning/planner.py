"""Where a step's plan comes from: fresh groups, replayed ones and demonstrations."""

import asyncio
from typing import NamedTuple, Protocol

from storage.events import Execution, Planned
from storage.folder import Folder
from storage.history import History
from storage.ledger import Verdict, write_ledger
from storage.plan import Plan
from storage.writer import Writer
from training.inputs import Inputs
from training.planning.assembly import held_out_plan, make_plan
from training.planning.curriculum import Curriculum
from training.planning.feed import Feed, FreshGroups
from training.planning.imitation import Imitated, Imitation
from training.planning.long_rows import LongRows
from training.planning.replay import Replay
from training.planning.selection import Selection
from training.workers.cluster import RunCluster
from training.workers.generators import GeneratorPool
from training.workers.memory import RowsTooLongError
from training.workers.teacher import Teacher
from training.workers.trainer import Trainer


class Workers(NamedTuple):
    cluster: RunCluster
    trainer: Trainer
    generators: GeneratorPool | None
    """None if nothing is sampled for training."""
    teacher: Teacher | None = None


class PlanSource(Protocol):
    """What the loop gets its plans from.

    It is made before the cluster starts, so that it can refuse bad input. It keeps no config until `start` gives it the
    run's resolved one.
    """

    async def start(self, inputs: Inputs, writer: Writer, workers: Workers, tasks: asyncio.TaskGroup) -> None:
        """Take up where the writer's history ends. That is still whole, and is compacted once the loop runs."""

    async def plan(self, step: int) -> tuple[Planned, Plan]:
        """Write a step's plan and ledger, and return the event that will commit them."""

    def plan_without(self, rows: RowsTooLongError) -> tuple[Planned, Plan]:
        """The last step's plan again, without `rows`. Later plans leave such rows out too."""

    def execution(self, step: int) -> Execution | None:
        """How the step is to be executed, if not as the config says."""

    def release(self) -> None:
        """The generators hold one more version."""


class _Draft(NamedTuple):
    """All that a step's plan is written from."""

    step: int
    verdicts: list[Verdict]
    counts: dict[str, float]
    cursor: int
    retired: list[str]
    restored: list[str]
    imitated: Imitated


class Planner:
    """The `PlanSource` of a run that makes its own plans. It owns the parts that supply and judge its groups."""

    def __init__(self, inputs: Inputs, folder: Folder, history: History | None) -> None:
        """Checks the queries and the other runs that the config names. `history` is that of a run to resume."""
        config = inputs.config
        self._selection = Selection.of(config, inputs.code)
        self._curriculum = Curriculum(config, len(inputs.prompts), history) if inputs.prompts else None
        self._replay = Replay(inputs, self._selection, folder, history) if config.replayed_per_step else None
        if self._replay and not inputs.prompts:
            self._replay.check_offline(history)
        self._feed: Feed | None = None
        self._imitation: Imitation | None = None
        self._long_rows = LongRows()

    async def start(self, inputs: Inputs, writer: Writer, workers: Workers, tasks: asyncio.TaskGroup) -> None:
        cluster, generators = workers.cluster, workers.generators
        self._inputs, self._history, self._progress = inputs, writer.history, cluster.progress
        if inputs.demonstrations:
            self._imitation = Imitation(inputs, writer, workers.trainer, cluster.progress)
        for part in (self._replay, self._curriculum):
            for note in part.notes if part else ():
                cluster.progress.note(note)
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
                teacher=workers.teacher,
            )

    async def plan(self, step: int) -> tuple[Planned, Plan]:
        with self._progress.phase("generate"):
            fresh = await self._feed.take(step) if self._feed else FreshGroups(cursor=self._history.cursor)
        with self._progress.phase("plan"):
            verdicts, groups = list(fresh.verdicts), [verdict.group for verdict in fresh.verdicts]
            if self._replay:
                verdicts += self._replay.take(step)
                self._replay.observe(groups, step)
            retired, restored = self._curriculum.observe(groups, fresh.cursor) if self._curriculum else ([], [])
            if undone := self._history.plans.get(step):
                # Older releases apply every plan that they read, so a plan takes back what the one it replaces did.
                retired, restored = (
                    retired + [key for key in undone.restored if key not in restored],
                    restored + [key for key in undone.retired if key not in retired],
                )
            counts = {
                "skipped_prompts": float(fresh.skipped),
                "retired_prompts": self._curriculum.retired if self._curriculum else 0,
            }
            imitated = await self._imitation.take(step) if self._imitation else Imitated(self._history.shown)
            verdicts, counts = verdicts + imitated.verdicts, counts | imitated.counts
            self._draft = _Draft(step, verdicts, counts, fresh.cursor, retired, restored, imitated)
            return self._write(self._draft)

    def plan_without(self, rows: RowsTooLongError) -> tuple[Planned, Plan]:
        self._long_rows.limit = rows.limit
        return self._write(self._draft)

    def _write(self, draft: _Draft) -> tuple[Planned, Plan]:
        step, verdicts, folder = draft.step, draft.verdicts, self._history.folder
        if warning := self._long_rows.leave_out(folder, step, verdicts):
            self._progress.warn(warning)
        config, imitated = self._inputs.config, draft.imitated
        held_out = {name: held_out_plan(step, config, own) for name, own in imitated.held_out.items()}
        plan = make_plan(step, config, self._inputs.code, verdicts, draft.counts)
        plan = plan.model_copy(update={"held_out": held_out})
        planned = Planned(
            step=step,
            plan=plan.write(folder),
            ledger=write_ledger(folder, step, verdicts),
            cursor=draft.cursor,
            retired=draft.retired,
            restored=draft.restored,
            shown=imitated.cursor,
            parts=imitated.parts,
            held_out=[file for own in held_out.values() for file in own.files]
            + (self._imitation.held_out_images if self._imitation and held_out else []),
        )
        return planned, plan

    def execution(self, step: int) -> None:
        return None

    def release(self) -> None:
        if self._feed:
            self._feed.release()
