"""Checkpoints and models: when they are written, and how long they are kept."""

import asyncio
from collections.abc import Awaitable, Callable

from storage.events import Saved
from storage.writer import Writer
from training.inputs import Inputs
from training.workers.trainer import Trainer


class Checkpointer:
    """Owns the schedule of saving and pruning, and the one checkpoint that may be on its way to the disk."""

    def __init__(self, inputs: Inputs, trainer: Trainer, writer: Writer, tasks: asyncio.TaskGroup) -> None:
        self._config, self._trainer, self._writer, self._tasks = inputs.config, trainer, writer, tasks
        self._models_are_evaluated = inputs.evaluates or inputs.config.eval.external
        self._sealing: asyncio.Task[None] | None = None

    async def save_due(self, step: int) -> Saved | None:
        """Save whatever is due at `step` and not yet there. Returns its model, if that is due to be evaluated.

        The model is committed before the next plan, so a resumed run never has to go back for it.
        """
        config, history = self._config, self._writer.history
        last = step >= config.run.steps
        model_is_due = step > 0 and (last or (config.eval.every and step % config.eval.every == 0))
        if model_is_due and step not in history.saved["model"]:
            saved = await self._trainer.save("model", step)
            self._commit(saved.model_copy(update={"evaluate": self._models_are_evaluated}))
        # The checkpoint of step 0 pins an adapter's first weights.
        if last or (step % config.checkpoint.every == 0 and (step or config.model.lora_rank)):
            await self.checkpoint(step, wait=last or not step)
        model = history.saved["model"].get(step)
        return model if model and model.evaluate else None

    async def checkpoint(self, step: int, wait: bool) -> None:
        """Unless it is to `wait`, this returns once the state is written, and commits it once that is durable."""
        if self._sealing:
            await self._sealing
        self.prune()
        if step in self._writer.history.saved["checkpoint"]:
            return
        if wait:
            self._commit(await self._trainer.save("checkpoint", step))
        else:
            self._sealing = self._tasks.create_task(self._seal(await self._trainer.begin_checkpoint(step)))

    def prune(self) -> None:
        """Remove all but the newest few. Step 0's stay, and so do the best model and those awaiting evaluation."""
        history = self._writer.history
        # Another process may be the evaluator.
        history.evaluations.refresh()
        best = history.evaluations.best()
        for what, saved in history.saved.items():
            for step in sorted(step for step in saved if step)[: -self._config.checkpoint.keep]:
                awaited = saved[step].evaluate and not history.evaluations.finished(step)
                if what == "checkpoint" or not (awaited or step == best):
                    self._writer.remove(saved[step])

    async def _seal(self, finish: Callable[[], Awaitable[Saved | None]]) -> None:
        if saved := await finish():
            self._commit(saved)

    def _commit(self, saved: Saved) -> None:
        self._writer.commit(saved)
        self.prune()
