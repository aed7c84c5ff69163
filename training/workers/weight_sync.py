"""From the trainer's weights to the generators', through files in the run's scratch folder."""

import asyncio
from collections.abc import Awaitable, Callable

from dataflow.group import WorkerGroup
from rollout.engines import probe
from storage.folder import unique
from storage.writer import SCRATCH
from training.inputs import Inputs
from training.workers.cluster import RunCluster
from training.workers.generators import GeneratorPool
from training.workers.trainer import Trainer


class WeightSync:
    """Brings the generators to each version in turn. It owns that order, and deletes each version's files after use.

    A version whose weights have not `changed` is only renumbered, and needs no file. Version 0
    comes with a probe all the same, by which the generators prove that they hold the trainer's weights.
    """

    def __init__(
        self, inputs: Inputs, cluster: RunCluster, trainer: Trainer, generators: GeneratorPool, tasks: asyncio.TaskGroup
    ) -> None:
        self.generators, self._cluster = generators, cluster
        self._trainer, self._folder, self._progress, self._tasks = trainer, cluster.folder, cluster.progress, tasks
        self._probe = inputs.chat.tokenizer.encode(probe.TEXT)[: probe.TOKENS]
        self._loading: asyncio.Task[None] | None = None

    async def sync(self, version: int, changed: bool) -> None:
        """Return once the generators hold `version`."""
        with self._progress.phase("publish"):
            if changed:
                # The new file then takes the old one's pages, which a virtual machine fills three times as fast.
                self._folder.remove(await self.generators.release_files(SCRATCH))
            await self._load(version, await self._publish(version, changed))

    async def sync_in_background(self, version: int, changed: bool, then: Callable[[], Awaitable[None]]) -> None:
        """Return once the trainer has written `version`.

        The generators load it after the version before, and get no later one until `then` has run.
        """
        with self._progress.phase("publish"):
            paths = await self._publish(version, changed)
        previous = self._loading

        async def load() -> None:
            if previous:
                await previous
            await self._load(version, paths)
            await then()

        self._loading = self._tasks.create_task(load())

    async def wait(self) -> None:
        """Wait for whatever goes on in the background."""
        if self._loading:
            await self._loading

    async def _publish(self, version: int, changed: bool) -> list[str]:
        async def work(group: WorkerGroup) -> list[str]:
            path = self._folder.sign(f"{SCRATCH}/{version}-{unique()}")
            call = group.publisher.publish(self._folder, path, self._probe, version > 0)
            return (await self._cluster.call(group, call))[0]

        paths = await self._trainer.with_recovery(work) if changed or not version else []
        await self._trainer.sleep()
        return paths

    def metrics(self) -> dict[str, float]:
        """Numbers for the step whose outcome is about to be committed."""
        return {}

    async def _load(self, version: int, paths: list[str]) -> None:
        self._folder.remove(await self.generators.load_weights(version, paths))
