"""Plays batches of episodes, scores them, and writes them to the store."""

import asyncio
import itertools
import time
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from rollout.agents.config import AgentConfig
from rollout.agents.episodes import Episodes
from rollout.chat.template import Chat
from rollout.code import Code
from rollout.engines import Sampler
from rollout.engines.config import EngineConfig, EngineSetup, Vision
from rollout.records import Prompt, Rollout, Sampling, Score, derive_seed
from rollout.rewards.config import RewardConfig
from rollout.rewards.scorer import Scorer
from rollout.rows import PlayedEpisode, sample_of, to_rows
from rollout.seeds import seed_globals
from storage import images, tables
from storage.dumps import recorder
from storage.events import Missing, Part, Pins
from storage.folder import Folder
from storage.groups import Group, summarise


@dataclass(frozen=True)
class WorkerSetup:
    """What every generator of a run is built from."""

    model: str
    revision: str | None
    dtype: str
    lora_rank: int
    chat_template: str | None
    chat_template_args: dict[str, object]
    engine: EngineConfig
    agent: AgentConfig
    reward: RewardConfig
    code: Code
    seed: int
    max_new_tokens: int
    steps: int
    dumps: str | None = None
    """Where `storage.dump` writes."""
    verbose_dumps: bool = False
    longest: int | None = None
    vision: Vision | None = None
    image_args: dict[str, Any] = field(default_factory=dict)

    def chat(self, folder: str) -> Chat:
        return Chat.load(folder, self.chat_template, self.chat_template_args, self.image_args)

    def engine_setup(self, folder: str, threads: int, gpus: tuple[str, ...], shared: bool) -> EngineSetup:
        return EngineSetup(
            self.engine,
            folder,
            self.dtype,
            self.lora_rank,
            threads,
            gpus,
            shared,
            self.longest,
            self.vision,
            self.image_args,
        )

    def for_teacher(self, pins: Pins, tensor_parallel: int) -> "WorkerSetup":
        engine = self.engine.model_copy(update={"tensor_parallel": tensor_parallel})
        return replace(
            self.for_lending(),
            model=pins.model,
            revision=pins.revision,
            engine=engine,
            lora_rank=0,
            vision=self.vision and "frozen",
        )

    def for_lending(self) -> "WorkerSetup":
        """For a generator whose episodes are played elsewhere. It needs none of the user's code and libraries."""
        return replace(self, agent=AgentConfig(), reward=RewardConfig(functions=[]), code=Code())


@dataclass(frozen=True)
class Draw:
    """A prompt at its position in a stream of prompts."""

    position: int
    epoch: int
    prompt: Prompt
    size: int | None = None
    """How many episodes to play, if not as many as the batch says."""


@dataclass(frozen=True)
class Batch:
    """Groups to sample together and write as one file."""

    folder: Folder
    run_id: str
    prefix: str
    """What the groups' ids begin with."""
    split: str
    version: int
    sampling: Sampling
    group_size: int
    draws: list[Draw]
    path: str = ""
    """Where in `folder` to write. Each attempt at a batch has its own."""


@dataclass(frozen=True)
class WrittenBatch:
    """A batch's file, which is not yet committed, and its summary."""

    part: Part
    groups: list[Group]


def _file_dumps_under(batch: Batch, draw: Draw, *sample: int) -> None:
    """Name this task's dumps by its position in the data, which scheduling cannot change."""
    dataset = [] if batch.split == "train" else [draw.prompt.dataset]
    recorder.use(recorder.current()._replace(rank=".".join(map(str, [*dataset, draw.position, *sample]))))


class Player:
    """What generators and episode workers share. It owns the reward processes, and the batches not yet written."""

    def __init__(self, setup: WorkerSetup, role: str, rank: int) -> None:
        seed_globals(setup.seed)  # What users' files draw as they are imported is the same on every worker.
        self._setup, self._tags = setup, recorder.configure(setup.dumps, role, rank, setup.verbose_dumps)
        self._scorer = Scorer(
            setup.reward, setup.code, seed=setup.seed, max_new_tokens=setup.max_new_tokens, max_steps=setup.steps
        )
        self._scoring: dict[str, tuple[Batch, asyncio.Future[list[list[PlayedEpisode]]]]] = {}
        self._scored_at = 0.0

    async def score(self, path: str) -> WrittenBatch:
        batch, scoring = self._scoring.pop(path)
        return await asyncio.to_thread(self._write, batch, await scoring)

    def stalled_seconds(self) -> float:
        """The time since a token was sampled or a group was scored. Not async, as users' code may block the loop."""
        return time.monotonic() - max(self._episodes.progressed_at, self._scored_at)

    async def close(self) -> None:
        await asyncio.gather(self._scorer.close(), self._episodes.close())
        recorder.configure(None)

    async def flush(self) -> None:
        """End the scorers, wait for every dump, and raise those that failed."""
        await self._scorer.close()
        await asyncio.to_thread(recorder.flush)

    def _load_episodes(self, chat: Chat) -> None:
        self._episodes = Episodes(self._setup.agent, chat, self._setup.code)

    async def _generate(self, batch: Batch, engine: Sampler) -> None:
        """Play every episode. Each group's scoring begins as soon as it is complete, and `score` waits for that."""
        # Training samples are tagged with the earliest step that can train them.
        tags = self._tags._replace(step=batch.version + (batch.split == "train"))
        recorder.use(tags if batch.split == "train" else tags._replace(role="evaluator"))
        # No two batches of a run begin alike, whichever worker plays them and however often the run is resumed.
        first = batch.draws[0]
        seed_globals(derive_seed(self._setup.seed, batch.split, batch.version, first.prompt.dataset, first.position))
        episodes = [
            [
                asyncio.create_task(self._play(batch, draw, sample, engine))
                for sample in range(draw.size or batch.group_size)
            ]
            for draw in batch.draws
        ]
        playing = [asyncio.gather(*group) for group in episodes]
        scoring = asyncio.gather(
            *(self._score(batch, draw, group) for draw, group in zip(batch.draws, playing, strict=True))
        )
        # If the batch is given up, nothing awaits this, and asyncio would log its cancellation as an error.
        scoring.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await asyncio.gather(*playing)
        except BaseException:
            scoring.cancel()
            for episode in itertools.chain(*episodes):
                episode.cancel()
            raise
        self._scoring[batch.path] = batch, scoring

    async def _play(self, batch: Batch, draw: Draw, sample: int, engine: Sampler) -> PlayedEpisode:
        _file_dumps_under(batch, draw, sample)
        seed = derive_seed(self._setup.seed, batch.split, draw.prompt.id, draw.position, sample)
        sampling, started = replace(batch.sampling, seed=seed), time.time()
        rollout: Rollout = await self._episodes.run(draw.prompt, engine, sampling)
        if rollout.cut and rollout.reward is None and not self._setup.reward.functions:
            rollout.reward = 0.0  # Otherwise a policy that is about to lose could run into a limit, and go unscored.
        return PlayedEpisode(draw.prompt, sample, sampling, rollout, Score(None), started, time.time() - started)

    async def _score(
        self, batch: Batch, draw: Draw, playing: asyncio.Future[list[PlayedEpisode]]
    ) -> list[PlayedEpisode]:
        _file_dumps_under(batch, draw)
        episodes = await playing
        scorable = [episode for episode in episodes if episode.rollout.segments and not episode.rollout.error]
        started = time.time()
        scores = await self._scorer.score(
            [sample_of(one.prompt, one.rollout.segments, one.rollout.reward) for one in scorable], batch.version
        )
        for episode, score in zip(scorable, scores, strict=True):
            episode.score, episode.score_seconds = score, time.time() - started
        if scorable:
            self._scored_at = time.monotonic()
        return episodes

    def _write(self, batch: Batch, groups: list[list[PlayedEpisode]]) -> WrittenBatch:
        rows, missing = [], []
        for draw, episodes in zip(batch.draws, groups, strict=True):
            columns = {"run_id": batch.run_id, "split": batch.split, "epoch": draw.epoch, "position": draw.position}
            for episode in episodes:
                rows += to_rows(episode, batch.prefix, columns, self._setup.reward.pass_threshold)
                if not episode.rollout.segments:
                    missing.append(Missing(draw.position, draw.prompt.id, draw.prompt.dataset, episode.rollout.error))
        table = pa.Table.from_pylist(rows, tables.TRAJECTORIES)
        file = tables.write(batch.folder, batch.path, table)
        segments = (segment for episodes in groups for episode in episodes for segment in episode.rollout.segments)
        shown = images.write(batch.folder, (image for segment in segments for image in segment.images))
        positions = [draw.position for draw in batch.draws]
        part = Part(file=file, rows=len(rows), positions=positions, missing=missing, images=shown)
        return WrittenBatch(part, summarise(part, table, batch.prefix))
