"""Fresh groups for each step: drawn from the prompts, admitted under the staleness bound, generated and committed."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from dataflow.admission import Admission
from rollout.data.prompts import Prompts
from rollout.player import Batch, Draw, WrittenBatch
from rollout.records import Sampling
from rollout.text import ERROR_LENGTH, clipped
from storage import tables
from storage.errors import InputError
from storage.events import Generated, Incident, Missing, Part
from storage.groups import Group, read_groups, summarise
from storage.history import History
from storage.ledger import Verdict
from storage.writer import Writer
from training.inputs import Inputs
from training.monitoring.progress import Progress
from training.planning.curriculum import Curriculum
from training.planning.episode_errors import EpisodeErrors
from training.planning.selection import Selection
from training.workers.failures import WorkError
from training.workers.generators import GeneratorPool
from training.workers.teacher import Teacher

ROWS_NAMED = 10


@dataclass
class FreshGroups:
    """What one step took from the feed."""

    verdicts: list[Verdict] = field(default_factory=list)
    cursor: int = 0
    """The position in the prompt stream just after the last of them."""
    skipped: int = 0
    """How many prompts on the way there were too long, or could not be rendered."""


@dataclass
class _Admitted:
    draw: Draw
    skipped: int
    """How many prompts just before it were skipped."""
    was_stored: bool
    """Whether an earlier driver generated it."""
    group: asyncio.Future[Group] = field(default_factory=asyncio.Future)
    """Resolves once the group is committed."""


class Feed:
    """Owns the prompt stream, the admission, and the queue of groups that are admitted and have no fate yet."""

    def __init__(
        self,
        inputs: Inputs,
        writer: Writer,
        generators: GeneratorPool,
        *,
        selection: Selection,
        curriculum: Curriculum,
        progress: Progress,
        tasks: asyncio.TaskGroup,
        teacher: Teacher | None = None,
    ) -> None:
        assert inputs.prompts
        config, history = inputs.config, writer.history
        self._config, self._fits, self._writer, self._generators = config, inputs.fits, writer, generators
        self._selection, self._curriculum, self._progress, self._tasks = selection, curriculum, progress, tasks
        self._teacher = teacher
        self._staleness = config.rollout.max_staleness or 0
        self._groups_per_generator = max(1, config.rollout.max_concurrent // config.rollout.group_size)
        self._admission = Admission(
            batch=config.fresh_per_step,
            staleness=self._staleness,
            steps=config.run.steps - history.step,
            max_running=self._groups_per_generator * generators.size,
        )
        stored = read_groups(writer.folder, history.waiting_parts(), writer.record.run_id)
        self._stored = {group.position: group for group in stored if group.position >= history.cursor}
        # What an earlier driver's settings or bugs spoiled must not cost this one a step. But a synchronous run that
        # was merely stopped keeps its failed groups, so that it ends where an unbroken one does.
        self._spoiled_fates = ("stale", "failed") if self._staleness or _may_be_mended(history) else ("stale",)
        self._draws = self._stream(inputs.prompts, history.cursor)
        self._queue: deque[_Admitted] = deque()
        self._queued = asyncio.Event()
        self._uncommitted: list[tuple[WrittenBatch, Sequence[_Admitted]]] = []
        self._errors = EpisodeErrors(progress)
        self._refused: set[int] = set()
        self._open = False

    def release(self) -> None:
        """The generators hold the next version. The first call says that they hold the one that the run resumes at."""
        if self._open:
            self._admission.release()
        self._open = True
        self._admit_early()

    async def take(self, step: int) -> FreshGroups:
        """The next groups in the order of admission, up to a batch of them that count."""
        batch, fresh = self._admission.batch, FreshGroups()
        played: list[Group] = []
        refills_left = self._config.filter.max_refill * batch
        while sum(not verdict.replaced for verdict in fresh.verdicts) < batch:
            admitted = await self._next_admitted()
            verdict = self._selection.judge(await admitted.group, oldest=step - 1 - self._staleness)
            if admitted.was_stored and verdict.fate in self._spoiled_fates:
                verdict.replaced = True
            elif self._config.refill and verdict.fate != "trained" and refills_left:
                verdict.replaced = True
                refills_left -= 1
            if verdict.replaced:
                self._admission.refund()
                self._admit_early()
            fresh.verdicts.append(verdict)
            played += [] if admitted.was_stored else [verdict.group]
            fresh.cursor = admitted.draw.position + 1
            fresh.skipped += admitted.skipped
        # The errors of stored groups are an earlier driver's, and their cause may be gone.
        self._errors.check(step, played)
        if not refills_left:
            self._warn_if_starved(step, fresh.verdicts)
        return fresh

    async def _next_admitted(self) -> _Admitted:
        while not self._queue:
            self._queued.clear()
            self._admit()
            await self._queued.wait()
        return self._queue.popleft()

    def _admit_early(self) -> None:
        # A synchronous run admits only when its queue is empty, so that timing never decides who shares a batch.
        if self._staleness:
            self._admission.max_running = self._groups_per_generator * max(self._generators.size, self._generators.live)
            self._admit()

    def _admit(self) -> None:
        new: list[_Admitted] = []
        while self._open and self._admission.room() > 0:
            draw, skipped = next(self._draws)
            admitted = _Admitted(draw, skipped, was_stored=draw.position in self._stored)
            self._admission.submit()
            self._queue.append(admitted)
            self._queued.set()
            if admitted.was_stored:
                admitted.group.set_result(self._stored.pop(draw.position))
                self._admission.accept()
            else:
                new.append(admitted)
        if self._staleness:
            for admitted in new:
                self._tasks.create_task(self._generate([admitted]))
        elif new:
            self._tasks.create_task(self._generate(new))

    async def _generate(self, admitted: Sequence[_Admitted]) -> None:
        """Cut `admitted` evenly among the generators, and commit all of it at once."""
        count = min(self._generators.shares, len(admitted))
        shares = [admitted[len(admitted) * n // count : len(admitted) * (n + 1) // count] for n in range(count)]
        batches, generate = (
            list(map(self._batch, shares)),
            partial(self._generators.generate, exclusive=not self._staleness),
        )
        written = await asyncio.gather(*(_or_failed(batch, generate(batch)) for batch in batches))
        if teacher := self._teacher:
            async with teacher.turn():
                taught = (
                    _or_failed(batch, teacher.teach(batch, one)) for batch, one in zip(batches, written, strict=True)
                )
                written = await asyncio.gather(*taught)
        self._uncommitted += zip(written, shares, strict=True)
        # Whatever else finishes in this turn of the event loop shares the commit.
        await asyncio.sleep(0)
        self._commit()
        self._admit_early()

    def _batch(self, share: Sequence[_Admitted]) -> Batch:
        rollout, run_id = self._config.rollout, self._writer.record.run_id
        return Batch(
            folder=self._writer.folder,
            run_id=run_id,
            prefix=run_id,
            split="train",
            version=self._generators.version,
            sampling=Sampling(rollout.max_new_tokens, rollout.temperature, rollout.top_p),
            group_size=rollout.group_size,
            draws=[admitted.draw for admitted in share],
        )

    def _commit(self) -> None:
        ready, self._uncommitted = self._uncommitted, []
        if ready:
            self._writer.commit(Generated(parts=[written.part for written, _ in ready]))
        for written, share in ready:
            self._admission.accept(len(share))
            for admitted, group in zip(share, written.groups, strict=True):
                # It is cancelled if the run is being stopped.
                if not admitted.group.done():
                    admitted.group.set_result(group)

    def _stream(self, prompts: Prompts, cursor: int) -> Iterator[tuple[Draw, int]]:
        """The prompts to play from `cursor` on, each with the number of skipped ones just before it.

        Every position has its prompt, drawn or not, so a resumed run finds its stored groups by position.
        """
        epoch, start = divmod(cursor, len(prompts))
        skipped = passed_over = 0
        while True:
            order = prompts.order(self._config.run.seed, epoch)
            for offset in range(start, len(prompts)):
                draw = Draw(epoch * len(prompts) + offset, epoch, prompts[index := int(order[offset])])
                passed_over += 1
                if draw.position not in self._stored:
                    # After an epoch's worth with nothing to draw, any prompt will do.
                    if passed_over <= len(prompts) and self._curriculum.skips(draw.prompt.id, draw.position):
                        continue
                    if not self._is_playable(prompts, index):
                        skipped += 1
                        continue
                yield replace(draw, size=self._curriculum.group_size(draw.prompt.id, draw.position)), skipped
                skipped = passed_over = 0
            epoch, start = epoch + 1, 0

    def _is_playable(self, prompts: Prompts, index: int) -> bool:
        try:
            return self._fits(prompts, index)
        except InputError as error:
            if index not in self._refused and len(self._refused) < ROWS_NAMED:
                self._refused.add(index)
                step, message = self._writer.history.step + 1, f"{error}. That prompt is skipped."
                self._writer.commit(Incident(step=step, role="data", message=message))
                self._progress.warn(f"step {step}: {message}")
            return False

    def _warn_if_starved(self, step: int, verdicts: Sequence[Verdict]) -> None:
        fates = Counter(verdict.fate for verdict in verdicts)
        if fates["trained"] < self._admission.batch:
            self._progress.warn(
                f"step {step} starves: it refilled up to filter.max_refill, and its {len(verdicts)} groups were "
                f"{', '.join(f'{count} {fate}' for fate, count in fates.most_common())}. "
                "no_signal means that a group's rewards were all equal: the prompts are too hard or too easy."
            )


def _may_be_mended(history: History) -> bool:
    """Whether a driver has failed, or begun with other code or settings, since the last step."""
    starts = [(start.code, start.config.get("reward"), start.config.get("rollout")) for start in history.starts[-2:]]
    return history.failed_since_step or starts[0] != starts[-1]


async def _or_failed(batch: Batch, work: Awaitable[WrittenBatch]) -> WrittenBatch:
    try:
        return await work
    except WorkError as error:
        return _failed(batch, clipped(str(error), ERROR_LENGTH))


def _failed(batch: Batch, error: str) -> WrittenBatch:
    """`batch` as if each of its episodes had ended with `error`."""
    table, positions = tables.TRAJECTORIES.empty_table(), [draw.position for draw in batch.draws]
    file = tables.write(batch.folder, tables.new_path("trajectories/train", batch.version), table)
    each = (draw for draw in batch.draws for _ in range(draw.size or batch.group_size))
    lost = [Missing(draw.position, draw.prompt.id, draw.prompt.dataset, error) for draw in each]
    part = Part(file=file, rows=0, positions=positions, missing=lost)
    return WrittenBatch(part, summarise(part, table, batch.prefix))
