"""Demonstrations for each step, and the held-out ones whose loss is measured after it."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

from rollout.data.demonstrations import Demonstrations
from rollout.imitation import Shown, WrittenDemonstrations, write_demonstrations
from storage import tables
from storage.events import Incident, Part
from storage.folder import File
from storage.history import History
from storage.ledger import Verdict
from storage.writer import Writer
from training.config.keys import Config
from training.inputs import Inputs
from training.monitoring.progress import Progress
from training.planning.feed import ROWS_NAMED
from training.workers.trainer import Trainer

FEWEST_FOR_A_RANK = 16


@dataclass
class Imitated:
    """What one step took of the demonstrations."""

    cursor: int
    """The position in their stream just after the last of them."""
    verdicts: list[Verdict] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    held_out: dict[str, list[Verdict]] = field(default_factory=dict)
    """By data set, if their loss is due."""
    counts: dict[str, float] = field(default_factory=dict)


def with_steps(config: Config, demonstrations: Demonstrations | None, history: History | None) -> Config:
    """`config`, with the steps that its epochs take if it only fine-tunes. With neither given, there is one epoch."""
    epochs = config.train.epochs or int("steps" not in config.run.model_fields_set)
    if not (demonstrations and config.fine_tunes and epochs):
        return config
    size, batch = demonstrations.epoch_size, config.train.prompts_per_step
    step, cursor = (history.step, history.shown) if history else (0, 0)
    whole, rest = divmod(max(0, epochs * size - cursor), size)
    steps = step + whole * math.ceil(size / batch) + math.ceil(rest / batch)
    return config.replace("run", steps=steps).replace("train", epochs=epochs)


class Imitation:
    """Owns the stream of demonstrations. The trainer's workers render and write them, a step's at a time.

    A step never spans two epochs, and one that is skipped is not replaced. So the number of steps is known without
    rendering anything.
    """

    def __init__(self, inputs: Inputs, writer: Writer, trainer: Trainer, progress: Progress) -> None:
        assert inputs.demonstrations
        self._inputs, self._config, self._set = inputs, inputs.config, inputs.demonstrations
        self._writer, self._trainer, self._progress = writer, trainer, progress
        self._rendering = inputs.rendering(writer.folder.signer)
        self._order = lru_cache(1)(partial(self._set.order, self._config.run.seed))
        self._held_out: dict[str, list[Verdict]] | None = None
        self.held_out_images: list[File] = []
        self._named: set[str] = set()

    async def take(self, step: int) -> Imitated:
        config, size, start = self._config, self._set.epoch_size, self._writer.history.shown
        epoch, offset = divmod(start, size)
        if config.train.epochs and epoch >= config.train.epochs:
            return Imitated(start, held_out=await self._held_out_if(self._is_due(step)))
        indexes = self._order(epoch)[offset : offset + config.train.prompts_per_step].tolist()
        path, prefix = partial(tables.new_path, "trajectories/train", step - 1), f"{self._writer.record.run_id}-d"
        written = await self._write(
            self._set, indexes, range(start, start + len(indexes)), epoch, path, prefix, "train"
        )
        verdicts = _verdicts(written)
        return Imitated(
            cursor=start + len(indexes),
            verdicts=verdicts,
            parts=[one.part.model_copy(update={"step": step}) for one in written],
            held_out=await self._held_out_if(self._is_due(step) or offset + len(indexes) == size),
            counts={"demonstrations": len(verdicts), "skipped_demonstrations": len(indexes) - len(verdicts)},
        )

    def _is_due(self, step: int) -> bool:
        every = self._config.eval.every
        return step in (1, self._config.run.steps) or bool(every and step % every == 0)

    async def _held_out_if(self, due: bool) -> dict[str, list[Verdict]]:
        """They are written once, beside the plans: no query or replay can take them for training rows."""
        if due and self._held_out is None:
            self._held_out, path = {}, partial(tables.new_path, "plans", self._writer.history.step + 1)
            for name, (source, indexes) in self._inputs.held_out.items():
                written = await self._write(source, indexes, range(len(indexes)), 0, path, name, "eval")
                self.held_out_images += [image for one in written for image in one.part.images]
                self._held_out |= {name: verdicts} if (verdicts := _verdicts(written)) else {}
        return self._held_out or {} if due else {}

    async def _write(
        self,
        source: Demonstrations,
        indexes: Sequence[int],
        positions: range,
        epoch: int,
        path: partial[str],
        prefix: str,
        split: str,
    ) -> list[WrittenDemonstrations]:
        def read() -> list[Shown]:
            return [
                Shown(position, epoch, self._inputs.demonstration(source, index))
                for position, index in zip(positions, indexes, strict=True)
            ]

        shown = await asyncio.to_thread(read)
        write = partial(write_demonstrations, self._writer.folder, self._rendering, prefix=prefix, split=split)
        written = await self._trainer.share_out(
            lambda share: partial(write, path=path(), shown=share), shown, FEWEST_FOR_A_RANK
        )
        for position, cause in (pair for one in written for pair in one.refused.items()):
            self._name(f"{source.where(indexes[position - positions.start])}: {cause}. That conversation is skipped.")
        return written

    def _name(self, message: str) -> None:
        if message not in self._named and len(self._named) < ROWS_NAMED:
            self._named.add(message)
            step = self._writer.history.step + 1
            self._writer.commit(Incident(step=step, role="data", message=message))
            self._progress.warn(f"step {step}: {message}")


def _verdicts(written: Sequence[WrittenDemonstrations]) -> list[Verdict]:
    groups = (group for one in written for group in one.groups)
    return [Verdict(group, "trained", {group.rows[0].episode_id: 1.0}, is_demonstration=True) for group in groups]
