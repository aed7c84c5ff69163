"""The driver's side of the teacher: rollouts pass through it before they are committed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollout.player import Batch, WrittenBatch
from training.workers.generators import GeneratorPool


class Teacher:
    """Owns whose turn it is on the workers that the teacher and the generators share, if they share any."""

    def __init__(self, pool: GeneratorPool, generators: GeneratorPool) -> None:
        self._pool, self._generators = pool, generators

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """A teacher that takes turns makes the run synchronous, so no generator is at work when this begins."""
        if not self._pool.takes_turns:
            yield
            return
        await self._generators.sleep()
        await self._pool.wake()
        yield
        await self._pool.sleep()
        await self._generators.wake()

    async def teach(self, batch: Batch, written: WrittenBatch) -> WrittenBatch:
        """`written` with the teacher's logprobs, in a new file. Raises WorkError if the batch itself is what fails."""
        if not written.part.rows:
            return written
        taught = await self._pool.teach(batch, written.part)
        await asyncio.to_thread(batch.folder.remove, [written.part.file.path])
        return taught
