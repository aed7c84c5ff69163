"""A teacher's worker: an engine that samples nothing, and gives stored tokens its own logprobs."""

import asyncio
import math

import numpy as np
import pyarrow as pa

from rollout.chat.tokenizer import load_tokenizer
from rollout.engines import LOADING, Scored, build_engine
from rollout.images import ids as image_ids
from rollout.model.source import starting_folder
from rollout.player import Batch, WorkerSetup, WrittenBatch
from rollout.weights.updates import Update
from storage import tables
from storage.events import Part
from storage.folder import Folder
from storage.groups import summarise
from storage.images import Image


class TeacherWorker:
    """It is pooled, put to sleep and replaced as a generator is. Its weights never change."""

    def __init__(
        self, setup: WorkerSetup, role: str, rank: int, threads: int, gpus: tuple[str, ...], shared: bool
    ) -> None:
        with LOADING:
            folder = str(starting_folder(setup.model, setup.revision))
            config = load_tokenizer(folder)[0].get_text_config()
            self._engine = build_engine(setup.engine_setup(folder, threads, gpus, shared))
        self._vocabulary, self._context = config.vocab_size, getattr(config, "max_position_embeddings", None)

    async def teach(self, batch: Batch, part: Part) -> WrittenBatch:
        """Write the rows of `part` again at `batch.path`, with the teacher's columns."""
        table = await asyncio.to_thread(tables.read, batch.folder, part.file)
        rows = list(zip(*(table[name].to_numpy() for name in ("token_ids", "loss_mask", "logprobs")), strict=True))
        shown = zip(rows, *(table[name].to_numpy() for name in image_ids.COLUMNS), strict=True)
        asked = await asyncio.to_thread(
            lambda: [
                self._askable(*image_ids.from_columns(batch.folder, ids, *own), mask) for (ids, mask, _), *own in shown
            ]
        )
        found = iter(await self._engine.score([one for one in asked if one.positions]))
        columns: dict[str, list[object]] = {"teacher_logprobs": [], "teacher_kl": []}
        for (_, mask, sampler), one in zip(rows, asked, strict=True):
            values = np.where(mask, np.float32("nan"), np.float32(0))
            values[one.positions] = next(found) if one.positions else []
            columns["teacher_logprobs"].append(values)
            gaps = (sampler - values)[one.positions]
            columns["teacher_kl"].append(float(gaps.mean()) if len(gaps) else math.nan)
        for name, cells in columns.items():
            table = table.set_column(table.column_names.index(name), name, pa.array(cells, table[name].type))
        part = part.model_copy(update={"file": await asyncio.to_thread(tables.write, batch.folder, batch.path, table)})
        return WrittenBatch(part, summarise(part, table, batch.prefix))

    def _askable(self, ids: np.ndarray, images: tuple[Image, ...], mask: np.ndarray) -> Scored:
        """The teacher has no opinion past its context, or from an id on that only pads the student's vocabulary."""
        known = np.logical_and.accumulate(ids[: self._context and self._context - 1] < self._vocabulary)
        positions = np.flatnonzero(mask[: len(known)] & known).tolist()
        return Scored(ids[: max(positions, default=0) + 1].tolist(), positions, images)

    async def update(self, version: int, folder: Folder, update: Update) -> None:
        await self._engine.update(version, [])

    async def sleep(self) -> None:
        await self._engine.sleep()

    async def flush(self) -> None:
        pass

    async def close(self) -> None:
        await self._engine.close()
