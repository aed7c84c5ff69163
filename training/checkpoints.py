"""Checkpoints and models: when they are written, and how long they are kept."""

import asyncio
from collections.abc import Awaitable, Callable

from storage.events import Saved
from storage.history import History
from storage.writer import Writer
from training.config.keys import Config
from training.workers.trainer import Trainer


class Checkpointer:
    def __init__(
        self,
        config: Config,
        evaluates: bool,
        trainer: Trainer,
        writer: Writer,
        history: History,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._config, self._trainer, self._writer, self._tasks = config, trainer, writer, tasks
        self._saved, self._evaluations = history.saved, history.evaluations
        self._evaluates = evaluates
        self._sealing: asyncio.Task[None] | None = None

    async def after(self, step: int) -> Saved | None:
        """Save whatever is due at `step` and not yet there. Returns its model, if that is due to be evaluated.

        The model is committed before the next plan, so a resumed run never has to go back for it.
        """
        config, last = self._config, step >= self._config.run.steps
        due = step > 0 and (last or (config.eval.every and step % config.eval.every == 0))
        if due and step not in self._saved["model"]:
            self._commit((await self._trainer.save("model", step)).model_copy(update={"evaluate": self._evaluates}))
        # The checkpoint of step 0 pins an adapter's first weights.
        if last or (step % config.checkpoint.every == 0 and (step or config.model.lora_rank)):
            await self.checkpoint(step, wait=last or not step)
        model = self._saved["model"].get(step)
        return model if model and model.evaluate else None

    async def checkpoint(self, step: int, wait: bool) -> None:
        if self._sealing:
            await self._sealing
        self.prune()
        if step in self._saved["checkpoint"]:
            return
        if wait:
            self._commit(await self._trainer.save("checkpoint", step))
        else:
            self._sealing = self._tasks.create_task(self._seal(await self._trainer.begin_checkpoint(step)))

    def prune(self) -> None:
        keep, results = self._config.checkpoint.keep, self._evaluations
        results.refresh()
        best = results.best()
        for what, saved in self._saved.items():
            for step in sorted(step for step in saved if step)[:-keep]:
                awaited = saved[step].evaluate and not results.finished(step)
                if what == "checkpoint" or not (awaited or step == best):
                    self._writer.remove(saved.pop(step))

    async def _seal(self, finish: Callable[[], Awaitable[Saved | None]]) -> None:
        if saved := await finish():
            self._commit(saved)

    def _commit(self, saved: Saved) -> None:
        self._writer.commit(saved)
        self._saved[saved.what][saved.step] = saved
        self.prune()
