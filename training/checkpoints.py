"""Checkpoints and models: when they are written, and how long they are kept."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from storage.events import Saved
from storage.writer import Writer
from training.inputs import Inputs
from training.workers.trainer import Kind, Trainer


class Checkpointer:
    """Owns the schedule of saving and pruning, and the checkpoint and the model that may be on their way to the disk.

    The ranks stop only to write their files. Those are made durable, or sent to a bucket, behind the next step.
    """

    def __init__(self, inputs: Inputs, trainer: Trainer, writer: Writer, tasks: asyncio.TaskGroup) -> None:
        self._config, self._trainer, self._writer, self._tasks = inputs.config, trainer, writer, tasks
        self._models_are_evaluated = inputs.evaluates or inputs.config.eval.external
        self._sealing: dict[Kind, asyncio.Task[bool]] = {}
        self._exported = asyncio.Event()
        """Clear from when a model is begun until it is committed."""
        self._exported.set()
        self._checkpointed_at = time.monotonic()

    async def save_due(self, step: int, wait: bool = False) -> bool:
        """Save whatever is due at `step` and not yet there. Says whether its model is due to be evaluated.

        At the last step, or if it is to `wait`, this returns only once that model is committed.
        """
        config, models = self._config, self._writer.history.saved["model"]
        last = step >= config.run.steps
        model_is_due = step > 0 and (last or (config.eval.every and step % config.eval.every == 0))
        to_evaluate = models[step].evaluate if step in models else bool(model_is_due) and self._models_are_evaluated
        if model_is_due and step not in models:
            self._exported.clear()
            await self._save("model", step, wait=last or wait)
        overdue = time.monotonic() - self._checkpointed_at > 60 * config.checkpoint.minutes
        # The checkpoint of step 0 pins an adapter's first weights.
        if last or ((step % config.checkpoint.every == 0 or overdue) and (step or config.model.lora_rank)):
            await self.checkpoint(step, wait=last or not step)
        return to_evaluate

    async def model(self, step: int) -> Saved | None:
        """The model of `step`, once it is committed. That of step 0 has no files."""
        if step and step not in self._writer.history.saved["model"]:
            await self._exported.wait()
        return self._writer.history.saved["model"].get(step)

    async def finish_export(self) -> bool:
        """Commit a step's model before the next outcome, so that a resumed run never has to go back for it.

        If it was lost with a rank, this takes the trainer back to write it again, and says so.
        """
        if "model" not in self._sealing or await self._sealing.pop("model"):
            return False
        await self._trainer.go_back()
        await self._save("model", self._writer.history.step, wait=True)
        return True

    async def checkpoint(self, step: int, wait: bool) -> None:
        """Unless it is to `wait`, this returns once the state is written, and commits it once that is durable."""
        if "checkpoint" in self._sealing:
            await self._sealing.pop("checkpoint")
        self.prune()
        if step not in self._writer.history.saved["checkpoint"]:
            await self._save("checkpoint", step, wait)
        self._checkpointed_at = time.monotonic()

    def prune(self) -> None:
        """Remove all but the newest few. Step 0's stay, and so do the best model and those awaiting evaluation."""
        history = self._writer.history
        # Another process may be the evaluator.
        history.evaluations.refresh()
        best = history.best()
        for what, saved in history.saved.items():
            for step in sorted(step for step in saved if step)[: -self._config.checkpoint.keep]:
                awaited = saved[step].evaluate and not history.evaluations.finished(step)
                if what == "checkpoint" or not (awaited or step == best):
                    self._writer.remove(saved[step])

    async def _save(self, what: Kind, step: int, wait: bool) -> None:
        if wait:
            self._commit(await self._trainer.save(what, step))
        else:
            self._sealing[what] = self._tasks.create_task(self._seal(await self._trainer.begin_save(what, step)))

    async def _seal(self, finish: Callable[[], Awaitable[Saved | None]]) -> bool:
        if saved := await finish():
            self._commit(saved)
        return saved is not None

    def _commit(self, saved: Saved) -> None:
        is_model = saved.what == "model"
        self._writer.commit(saved.model_copy(update={"evaluate": is_model and self._models_are_evaluated}))
        if is_model:
            self._exported.set()
        self.prune()
