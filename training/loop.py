"""The one loop. Synchronous, asynchronous, offline and reproduced runs all go through it.

    stage      waits for                                     and frees
    deliver    the trainer's weights, the last delivery      a step's places in admission
    plan       the next groups in the order of admission     nothing: they train where they are
    train      its plan to be committed                      the next delivery, once its outcome is committed
    save       that outcome                                  the evaluator, if the model is due

With max_staleness = 0 each stage waits for the one before. Above 0, deliveries and rollouts go on behind the trainer.
"""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from storage import tables
from storage.dumps import recorder
from storage.events import Execution, Metric, Planned, Saved, Trained
from storage.history import History
from storage.plan import Plan
from storage.writer import SCRATCH, Writer
from training.checkpoints import Checkpointer
from training.config.keys import Config
from training.evaluation.evaluator import Evaluator, pending
from training.monitoring.progress import SAMPLE_ROWS, Progress, StepDone
from training.workers.cluster import RunCluster
from training.workers.generators import Generators
from training.workers.trainer import Trainer


class Plans(Protocol):
    async def begin(
        self,
        site: RunCluster,
        writer: Writer,
        history: History,
        generators: Generators | None,
        tasks: asyncio.TaskGroup,
    ) -> None:
        """Take up where `history` ends."""

    def execution(self, step: int) -> Execution | None:
        """How the step is to be executed, if not as the config says."""

    async def plan(self, step: int) -> tuple[Planned, Plan]:
        """Write a step's plan and ledger, and return the event that will commit them."""

    def release(self) -> None:
        """The generators hold one more version."""


@dataclass
class Loop:
    config: Config
    writer: Writer
    plans: Plans
    trainer: Trainer
    keeper: Checkpointer
    progress: Progress
    tasks: asyncio.TaskGroup
    generators: Generators | None
    samples: bool
    """Whether the generators sample for training. If not, they are there only to evaluate."""
    evaluator: Evaluator | None
    evaluates_aside: bool
    """Whether the evaluator has workers or programs of its own, so that nothing waits for it."""

    async def run(self, history: History) -> None:
        self._delivery: asyncio.Task[None] | None = None
        self._evaluations: set[asyncio.Task[None]] = set()
        step = await self._resume(history)
        changed, model = step > 0, None
        self.progress.lap()
        while step < self.config.run.steps:
            await self._deliver(step, changed, model)
            step += 1
            recorder.set_step(step)
            planned, plan = await self.plans.plan(step)
            with self.progress.phase("plan"):
                self.writer.commit(planned)
            changed = await self._train(planned, plan)
            with self.progress.phase("save"):
                model = await self.keeper.after(step)
        if self._delivery:
            await self._delivery
        self.progress.doing = "evaluate"
        if model:
            await self._evaluate(step, model)
        await asyncio.gather(*self._evaluations)

    async def _resume(self, history: History) -> int:
        """Do whatever the last driver left undone, and return the step that the trainer is then at."""
        if self.generators:
            await self.generators.sleep()
        await self.trainer.catch_up(self.writer, history.saved["checkpoint"])
        step = history.step
        if planned := history.plans.get(step + 1):
            self.progress.lap()
            await self._train(planned, Plan.read(self.writer.folder, planned.plan))
            step += 1
        await self.keeper.after(step)
        if self.evaluator:
            self.progress.doing = "evaluate"
            self.evaluator.flush()
            for due, model in pending(history).items():
                await self._evaluate(due, model)
        return step

    async def _deliver(self, step: int, changed: bool, model: Saved | None) -> None:
        """Bring the generators to version `step`, and have that version evaluated if it is due."""
        generators, before = self.generators if self.samples else None, self._delivery
        with self.progress.phase("publish"):
            if generators and changed and not self.config.rollout.max_staleness:
                # The new file then takes the old one's pages, which a virtual machine fills three times as fast.
                self.writer.folder.remove(await generators.withdraw(SCRATCH))
            paths = await self.trainer.publish(step) if generators and changed else []

        async def load() -> None:
            if generators:
                self.writer.folder.remove(await generators.update(step, paths))

        async def behind() -> None:
            if before:
                await before
            await load()
            self.plans.release()
            if model:
                await self._evaluate(step, model)

        if self.config.rollout.max_staleness and generators:
            self._delivery = self.tasks.create_task(behind())
            return
        with self.progress.phase("publish"):
            await load()
        if model:
            # Before the next batch is admitted, so that the two never share an engine's step.
            with self.progress.phase("evaluate"):
                await self._evaluate(step, model)
        self.plans.release()

    async def _train(self, planned: Planned, plan: Plan) -> bool:
        """Train a committed plan and commit its outcome. Returns whether the weights have changed."""
        with self.progress.phase("train"):
            if self.generators:
                await self.generators.sleep()
            like = self.plans.execution(plan.step)
            if like and like.ranks != self.trainer.ranks:
                await self.keeper.checkpoint(plan.step - 1, wait=True)
                await self.trainer.resize(like.ranks)
            result, execution = await self.trainer.train(planned, like)
        if not result.finite:
            self.trainer.record(f"the gradient was not finite, so {result.applied.count(False)} update(s) were skipped")
        numbers = self.progress.lap() | result.metrics | {"applied": float(any(result.applied))}
        generated = next((m.value for m in plan.metrics if m.name == "generated_tokens"), 0)
        numbers["tokens_per_second"] = (generated or numbers["trained_tokens"]) / numbers["seconds"]
        if self.generators and self.samples:
            numbers["generators_idle_seconds"] = min(self.generators.idle_seconds(), numbers["seconds"])
        metrics = [*plan.metrics, *(Metric(None, name, value) for name, value in numbers.items())]
        files = [*result.files, tables.write_metrics(self.writer.folder, "metrics", plan.step, metrics)]
        self.writer.commit(
            Trained(step=plan.step, applied=result.applied, execution=execution, metrics=metrics, files=files)
        )
        self.progress.step = plan.step
        sample = plan.rows[:: max(1, len(plan.rows) // SAMPLE_ROWS)][:SAMPLE_ROWS]
        self.progress.report(StepDone(plan.step, metrics, [(plan.files[row.file], row.row) for row in sample]))
        return any(result.applied)

    async def _evaluate(self, step: int, model: Saved | None) -> None:
        async def job(evaluator: Evaluator) -> None:
            await evaluator.evaluate(step, model)
            self.keeper.prune()

        if self.evaluator and self.evaluates_aside:
            self._evaluations.add(task := self.tasks.create_task(job(self.evaluator)))
            task.add_done_callback(self._evaluations.discard)
        elif self.evaluator:
            await job(self.evaluator)
