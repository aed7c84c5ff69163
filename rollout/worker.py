"""A generator's worker: an engine, and the episodes that are played on it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rollout.engines import LOADING, Generator, build_engine, probe
from rollout.engines.config import EngineSetup
from rollout.model.source import starting_folder
from rollout.player import Batch, Player, WorkerSetup, WrittenBatch
from rollout.weights.receiver import Receiver
from rollout.weights.updates import Update
from storage.folder import Folder

T = TypeVar("T")


class RolloutWorker(Player):
    """One generator. It owns an engine, and brings that to each version of the weights."""

    def __init__(
        self, setup: WorkerSetup, role: str, rank: int, threads: int, gpus: tuple[str, ...], shared: bool
    ) -> None:
        super().__init__(setup, role, rank)
        with LOADING:
            folder = str(starting_folder(setup.model, setup.revision))
            chat = setup.chat(folder)
            self.engine = self.build_engine(setup.engine_setup(folder, threads, gpus, shared))
        in_bfloat16 = bool(gpus) if setup.dtype == "auto" else setup.dtype == "bfloat16"
        self._receiver = Receiver(folder)
        self._witness = probe.Witness(setup.engine.max_probe_gap, in_bfloat16)
        self._load_episodes(chat)

    def build_engine(self, setup: EngineSetup) -> Generator:
        return build_engine(setup)

    async def generate(self, batch: Batch, linger: float = 0) -> WrittenBatch | None:
        """Play every episode. If scoring then ends within `linger` seconds, this gives what `score` would have."""
        await self._generate(batch, self.engine)
        _, scoring = self._scoring[batch.path]
        return await self.score(batch.path) if linger and (await asyncio.wait([scoring], timeout=linger))[0] else None

    async def evaluate(self, batch: Batch) -> WrittenBatch:
        await self.generate(batch)
        return await self.score(batch.path)

    async def with_engine(self, function: Callable[[Generator], Awaitable[T]]) -> T:
        return await function(self.engine)

    async def capacity(self, length: int) -> int:
        return await self.engine.capacity(length)

    async def update(self, version: int, folder: Folder, update: Update) -> None:
        """Fetch new weights, and only then pause the engine for them. With a probe, see that it holds them."""
        async with self._receiver.fetched(folder, update.source) as weights:
            found = await self.engine.update(version, weights, update.probe.token_ids if update.probe else ())
        if update.probe:
            self._witness.check(version, update.probe, found)

    async def sleep(self) -> None:
        await self.engine.sleep()

    async def close(self) -> None:
        await asyncio.gather(super().close(), self.engine.close(), asyncio.to_thread(self._receiver.close))
